# FORWARD MODULE ebpfprof.binary.dynamic
from ebpfprof.binary.dynamic import may_have_shadow_stack as may_have_shadow_stack  # FORWARD  # noqa  # fmt: skip  # isort: skip
