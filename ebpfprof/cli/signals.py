# FORWARD MODULE ebpfprof.session.signals
from ebpfprof.session.signals import PAUSE_SIGNALS as PAUSE_SIGNALS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.signals import STOP_REQUEST as STOP_REQUEST  # FORWARD  # noqa  # fmt: skip  # isort: skip

from ebpfprof.session.signals import signal_fd as signal_fd  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.signals import StopSignals as StopSignals  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.signals import RecordingSignals as RecordingSignals  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.signals import AgentSignals as AgentSignals  # FORWARD  # noqa  # fmt: skip  # isort: skip
