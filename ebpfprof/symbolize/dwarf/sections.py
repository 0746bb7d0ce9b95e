# FORWARD MODULE ebpfprof.symbolize.dwarf.units
from ebpfprof.symbolize.dwarf.units import Sections as Sections  # FORWARD  # noqa  # fmt: skip  # isort: skip
