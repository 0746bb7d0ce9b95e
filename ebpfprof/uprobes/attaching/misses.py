# FORWARD MODULE ebpfprof.modes.trace.unmatched
from ebpfprof.modes.trace.unmatched import _BRINGS_CODE as _BRINGS_CODE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import _C_LIBRARY as _C_LIBRARY  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import _MAX_PROCESSES as _MAX_PROCESSES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import _MAX_MAP_BYTES as _MAX_MAP_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns as UnmatchedPatterns  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import Misses as Misses  # FORWARD  # noqa  # fmt: skip  # isort: skip
