# FORWARD MODULE ebpfprof.capture.bpf.loaders
from ebpfprof.capture.bpf.loaders import Source as Source  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.loaders import load as load  # FORWARD  # noqa  # fmt: skip  # isort: skip
