# FORWARD MODULE ebpfprof.symbolize.dwarf.units
from ebpfprof.symbolize.dwarf.units import Header as Header  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import Unit as Unit  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import number_of as number_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.units import line_number as line_number  # FORWARD  # noqa  # fmt: skip  # isort: skip
