# FORWARD MODULE ebpfprof.arch.patterns
from ebpfprof.arch.patterns import ROOT as ROOT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import _REACH as _REACH  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import pattern as pattern  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import word_at as word_at  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import code_before as code_before  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import signal_frame as signal_frame  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import Idioms as Idioms  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.arch.patterns import holds as holds  # FORWARD  # noqa  # fmt: skip  # isort: skip
