# FORWARD MODULE ebpfprof.uprobes.planning.patterns
from ebpfprof.uprobes.planning.patterns import _CHANGED as _CHANGED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import _RENAMED as _RENAMED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import _CLONE as _CLONE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import _CHANGE as _CHANGE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import uncloned_name as uncloned_name  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import clone_changes as clone_changes  # FORWARD  # noqa  # fmt: skip  # isort: skip
