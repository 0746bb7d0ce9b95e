# FORWARD MODULE ebpfprof.capture.preflight
from ebpfprof.capture.preflight import Call as Call  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import CALLS as CALLS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import refusal_of as refusal_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import seccomp_cure as seccomp_cure  # FORWARD  # noqa  # fmt: skip  # isort: skip
