# FORWARD MODULE ebpfprof.modes.trace.calls
from ebpfprof.modes.trace.calls import MAX_LOGGED_CALLS as MAX_LOGGED_CALLS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallFilters as CallFilters  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import FunctionTimes as FunctionTimes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import LoggedCall as LoggedCall  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallLog as CallLog  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import CallResults as CallResults  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import Filters as Filters  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.modes.trace.calls import Times as Times  # FORWARD  # noqa  # fmt: skip  # isort: skip
