# FORWARD MODULE ebpfprof.binary.debug_files
from ebpfprof.binary.debug_files import MAX_CHECKSUMMED_BYTES as MAX_CHECKSUMMED_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import _MAX_LINK_BYTES as _MAX_LINK_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import _CHECKSUM_STEP as _CHECKSUM_STEP  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import DebugLink as DebugLink  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import SupplementLink as SupplementLink  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import debug_link as debug_link  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import has_crc as has_crc  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import supplement_link as supplement_link  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import supplement_identity as supplement_identity  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import _standard_link as _standard_link  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import _cursor as _cursor  # FORWARD  # noqa  # fmt: skip  # isort: skip
