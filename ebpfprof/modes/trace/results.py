# FORWARD MODULE ebpfprof.modes.trace.calls
from ebpfprof.modes.trace.calls import MAX_LOGGED_CALLS as MAX_LOGGED_CALLS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import _SIGNIFICANT_BITS as _SIGNIFICANT_BITS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import _ENDINGS as _ENDINGS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import _ROW as _ROW  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallFilters as CallFilters  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import FunctionTimes as FunctionTimes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import LoggedCall as LoggedCall  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallLog as CallLog  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import _unpacked as _unpacked  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallResults as CallResults  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import Filters as Filters  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import Times as Times  # FORWARD  # noqa  # fmt: skip  # isort: skip
