# FORWARD MODULE ebpfprof.runtimes.go.functions
from ebpfprof.runtimes.go.functions import GoSymbolizer as GoNamer  # FORWARD  # noqa  # fmt: skip  # isort: skip
