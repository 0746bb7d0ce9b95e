# FORWARD MODULE ebpfprof.report.outcomes
from ebpfprof.report.outcomes import UnwindOutcomes as UnwindOutcomes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.outcomes import Endings as Endings  # FORWARD  # noqa  # fmt: skip  # isort: skip
