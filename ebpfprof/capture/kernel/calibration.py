# FORWARD MODULE ebpfprof.capture.bpf.kernel_layout
from ebpfprof.capture.bpf.kernel_layout import route_to_tasks as route_to_tasks  # FORWARD  # noqa  # fmt: skip  # isort: skip
