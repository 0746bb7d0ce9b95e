# FORWARD MODULE ebpfprof.capture.bpf.kernel_layout
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF as KERNEL_BTF  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.kernel_layout import layout_from_btf as layout_from_btf  # FORWARD  # noqa  # fmt: skip  # isort: skip
