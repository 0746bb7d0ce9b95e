# FORWARD MODULE ebpfprof.top.totals
from ebpfprof.top.totals import totals_of as sums_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
