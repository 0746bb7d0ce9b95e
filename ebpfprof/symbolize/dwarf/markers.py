# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.markers
from ebpfprof.uprobes.planning.dwarf.markers import PARSE_ERRORS as PARSE_ERRORS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import structs_for as structs_for  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import Markers as Markers  # FORWARD  # noqa  # fmt: skip  # isort: skip
