# FORWARD MODULE ebpfprof.capture.bpf.pid_filter
from ebpfprof.capture.bpf.pid_filter import SAMPLE as SAMPLE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.pid_filter import CHILDREN as CHILDREN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.pid_filter import SCOPE_MARKED as SCOPE_MARKED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.pid_filter import PID_LIMIT as PID_LIMIT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.bpf.pid_filter import PidFilter as PidFilter  # FORWARD  # noqa  # fmt: skip  # isort: skip
