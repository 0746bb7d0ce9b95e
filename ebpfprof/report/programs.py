# FORWARD MODULE ebpfprof.report.summary
from ebpfprof.report.summary import Program as Program  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import program_weights as program_weights  # FORWARD  # noqa  # fmt: skip  # isort: skip
