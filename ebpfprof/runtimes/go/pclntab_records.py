# FORWARD MODULE ebpfprof.runtimes.go.functions
from ebpfprof.runtimes.go.functions import GoCode as GoCode  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.runtimes.go.functions import go_code as go_code  # FORWARD  # noqa  # fmt: skip  # isort: skip
