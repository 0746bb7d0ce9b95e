# FORWARD MODULE ebpfprof.report.calls
from ebpfprof.report.calls import give_unique_names as give_unique_names  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.calls import functions_named as functions_named  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.calls import called as called  # FORWARD  # noqa  # fmt: skip  # isort: skip
