# FORWARD MODULE ebpfprof.linux.host
from ebpfprof.linux.host import lift_limit as lift_limit  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.linux.host import has_room_for_probes as has_room_for_probes  # FORWARD  # noqa  # fmt: skip  # isort: skip
