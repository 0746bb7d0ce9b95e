# FORWARD MODULE ebpfprof.top.totals
from ebpfprof.top.totals import TRIMMED as TRIMMED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import Bounds as Bounds  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import Process as Process  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import OTHERS as OTHERS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import Tally as Tally  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import Sums as Sums  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import sums_of as sums_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import is_of_waits as is_of_waits  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.totals import by_process as by_process  # FORWARD  # noqa  # fmt: skip  # isort: skip
