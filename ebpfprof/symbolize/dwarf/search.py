# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.search
from ebpfprof.uprobes.planning.dwarf.search import _PIECE_BYTES as _PIECE_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import _SMALL_INFO_BYTES as _SMALL_INFO_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import _LONGEST_INLINE_NAME as _LONGEST_INLINE_NAME  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import _FEW_OFFSETS as _FEW_OFFSETS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import _FOREIGN as _FOREIGN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import Word as Word  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import UnitSearch as UnitSearch  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.search import _holds_any as _holds_any  # FORWARD  # noqa  # fmt: skip  # isort: skip
