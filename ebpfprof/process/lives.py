# FORWARD MODULE ebpfprof.process.table
from ebpfprof.process.table import Lives as Lives  # FORWARD  # noqa  # fmt: skip  # isort: skip
