# FORWARD MODULE ebpfprof.runtimes.cpython.builds
from ebpfprof.runtimes.cpython.builds import DEBUG_COOKIE as DEBUG_COOKIE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import DEBUG_OFFSETS_BYTES as DEBUG_OFFSETS_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import Offsets as Offsets  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import Layout as Layout  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _INTERPRETER as _INTERPRETER  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _V3_11 as _V3_11  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _V3_12 as _V3_12  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import FIXED as FIXED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import SELF_DESCRIBING as SELF_DESCRIBING  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _DESCRIBED_AT as _DESCRIBED_AT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _IS_FREE_THREADED_AT as _IS_FREE_THREADED_AT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import _MAX_HEAD_BYTES as _MAX_HEAD_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.cpython.builds import described_layout as described_layout  # FORWARD  # noqa  # fmt: skip  # isort: skip
