# FORWARD MODULE ebpfprof.capture.rings.sideband
from ebpfprof.capture.rings.sideband import SideBand as SideBand  # FORWARD  # noqa  # fmt: skip  # isort: skip
