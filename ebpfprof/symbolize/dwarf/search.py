# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.search
from ebpfprof.uprobes.planning.dwarf.search import Word as Word  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import UnitSearch as UnitSearch  # FORWARD  # noqa  # fmt: skip  # isort: skip
