# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.markers
from ebpfprof.uprobes.planning.dwarf.markers import PARSE_ERRORS as PARSE_ERRORS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import _MAX_TABLE_BYTES as _MAX_TABLE_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import _Place as _Place  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import structs_for as structs_for  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import Markers as Markers  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.markers import _statements as _statements  # FORWARD  # noqa  # fmt: skip  # isort: skip
