# FORWARD MODULE ebpfprof.uprobes.planning.dwarf.parameters
from ebpfprof.uprobes.planning.dwarf.parameters import Kind as Kind  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.parameters import Type as Type  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.parameters import Parameter as Parameter  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.parameters import Prototype as Prototype  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.parameters import origins as origins  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.dwarf.parameters import prototype_of as prototype_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
