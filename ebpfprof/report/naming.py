# FORWARD MODULE ebpfprof.report.symbolize
from ebpfprof.report.symbolize import symbolize_profile as symbolize_profile  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import named as named  # FORWARD  # noqa  # fmt: skip  # isort: skip
