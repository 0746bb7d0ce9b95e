# FORWARD MODULE ebpfprof.modes.waits.trigger
from ebpfprof.modes.waits.trigger import _sched_stat_offsets as _sched_stat_offsets  # FORWARD  # noqa  # fmt: skip  # isort: skip
