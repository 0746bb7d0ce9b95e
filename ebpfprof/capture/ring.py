# FORWARD MODULE ebpfprof.capture.rings.ring
from ebpfprof.capture.rings.ring import Ring as Ring  # FORWARD  # noqa  # fmt: skip  # isort: skip
