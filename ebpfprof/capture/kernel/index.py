# FORWARD MODULE ebpfprof.capture.kernel_symbols
from ebpfprof.capture.kernel_symbols import KernelIndex as KernelIndex  # FORWARD  # noqa  # fmt: skip  # isort: skip
