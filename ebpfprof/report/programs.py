# FORWARD MODULE ebpfprof.report.summary
from ebpfprof.report.summary import _SHORT_ID as _SHORT_ID  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import Program as Program  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import program_weights as program_weights  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import _program_of as _program_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
