# FORWARD MODULE ebpfprof.modes.trace.unmatched
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns as UnmatchedPatterns  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.unmatched import Misses as Misses  # FORWARD  # noqa  # fmt: skip  # isort: skip
