# FORWARD MODULE ebpfprof.symbolize.dwarf.units
from ebpfprof.symbolize.dwarf.units import _TYPE as _TYPE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import _SKELETON as _SKELETON  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import _SPLIT_COMPILE as _SPLIT_COMPILE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import _SPLIT_TYPE as _SPLIT_TYPE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import Header as Header  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import Unit as Unit  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import number_of as number_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import line_number as line_number  # FORWARD  # noqa  # fmt: skip  # isort: skip
