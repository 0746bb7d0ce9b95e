# FORWARD MODULE ebpfprof.runtimes.cpython.builds
from ebpfprof.runtimes.cpython.builds import Offsets as Offsets  # FORWARD  # noqa  # fmt: skip  # isort: skip
