# FORWARD MODULE ebpfprof.capture.files
from ebpfprof.capture.files import MountNamespaces as MountNamespaces  # FORWARD  # noqa  # fmt: skip  # isort: skip
