# FORWARD MODULE ebpfprof.binary.frame_table
from ebpfprof.binary.frame_table import _SORTED_TABLE_ENCODING as _SORTED_TABLE_ENCODING  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import _MAX_HEADER_BYTES as _MAX_HEADER_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import _MAX_INDEX_BYTES as _MAX_INDEX_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import _NO_END as _NO_END  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import EhFrame as EhFrame  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import LooseEhFrame as LooseEhFrame  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import _cie_position as _cie_position  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.frame_table import eh_frame as eh_frame  # FORWARD  # noqa  # fmt: skip  # isort: skip
