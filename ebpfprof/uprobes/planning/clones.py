# FORWARD MODULE ebpfprof.uprobes.planning.patterns
from ebpfprof.uprobes.planning.patterns import uncloned_name as uncloned_name  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import clone_changes as clone_changes  # FORWARD  # noqa  # fmt: skip  # isort: skip
