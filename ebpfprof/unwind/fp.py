# FORWARD MODULE ebpfprof.unwind.rule
from ebpfprof.unwind.rule import frame_pointer_rule as frame_pointer_rule  # FORWARD  # noqa  # fmt: skip  # isort: skip
