# FORWARD MODULE ebpfprof.symbolize.dwarf.ranges
from ebpfprof.symbolize.dwarf.ranges import Coverage as Coverage  # FORWARD  # noqa  # fmt: skip  # isort: skip
