# FORWARD MODULE ebpfprof.unwind.outcome
from ebpfprof.unwind.outcome import _UNKNOWN_CODE as _UNKNOWN_CODE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.outcome import _FAILURES_IN_UNKNOWN_CODE as _FAILURES_IN_UNKNOWN_CODE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.outcome import _COMPLETE as _COMPLETE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.outcome import MissingFrames as MissingFrames  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION as UNKNOWN_FUNCTION  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.outcome import first_of as first_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
