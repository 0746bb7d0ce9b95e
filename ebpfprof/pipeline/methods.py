# FORWARD MODULE ebpfprof.pipeline.method_use
from ebpfprof.pipeline.method_use import MethodUse as MethodUse  # FORWARD  # noqa  # fmt: skip  # isort: skip
