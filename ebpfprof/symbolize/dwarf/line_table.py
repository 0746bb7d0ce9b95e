# FORWARD MODULE ebpfprof.symbolize.dwarf.lines
from ebpfprof.symbolize.dwarf.lines import LineTable as LineTable  # FORWARD  # noqa  # fmt: skip  # isort: skip
