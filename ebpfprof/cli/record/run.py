# FORWARD MODULE ebpfprof.session.targets
from ebpfprof.session.targets import running_target as running_target  # FORWARD  # noqa  # fmt: skip  # isort: skip
