# FORWARD MODULE ebpfprof.session.statistics
from ebpfprof.session.statistics import FORMAT_VERSION as FORMAT_VERSION  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.statistics import is_compiled as is_compiled  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.statistics import encode as encode  # FORWARD  # noqa  # fmt: skip  # isort: skip
