# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.instances
from ebpfprof.uprobes.planning.dwarf.instances import instances_in as instances_in  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.instances import children_of as children_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
