# FORWARD MODULE ebpfprof.capture.bpf.programs
from ebpfprof.capture.bpf.programs import Shape as Shape  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.programs import Programs as Programs  # FORWARD  # noqa  # fmt: skip  # isort: skip
