# FORWARD MODULE ebpfprof.report.outcomes
from ebpfprof.report.outcomes import _WITHOUT_CULPRIT as _WITHOUT_CULPRIT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.outcomes import UnwindOutcomes as UnwindOutcomes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.outcomes import Endings as Endings  # FORWARD  # noqa  # fmt: skip  # isort: skip
