# FORWARD MODULE ebpfprof.session.values
from ebpfprof.session.values import duration as duration  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import least_duration as least_duration  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import frequency as frequency  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import stack_limit as stack_limit  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import ring_size as ring_size  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import sample_bytes as sample_bytes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import size as size  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import depth as depth  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import pids as pids  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import cgroup as cgroup  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import methods as methods  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import count as count  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import folder as folder  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.session.values import checked_by as checked_by  # FORWARD  # noqa  # fmt: skip  # isort: skip
