# FORWARD MODULE ebpfprof.top.history
from ebpfprof.top.history import History as History  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import Scope as Scope  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import Interval as Window  # FORWARD  # noqa  # fmt: skip  # isort: skip
