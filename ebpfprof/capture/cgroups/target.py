# FORWARD MODULE ebpfprof.capture.targets.cgroup
from ebpfprof.capture.targets.cgroup import Cgroup as Cgroup  # FORWARD  # noqa  # fmt: skip  # isort: skip
