# FORWARD MODULE ebpfprof.capture.kernel_symbols
from ebpfprof.capture.kernel_symbols import KernelCode as KernelCode  # FORWARD  # noqa  # fmt: skip  # isort: skip
