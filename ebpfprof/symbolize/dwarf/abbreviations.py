# FORWARD MODULE ebpfprof.symbolize.dwarf.entries
from ebpfprof.symbolize.dwarf.entries import Entry as Entry  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Abbreviation as Abbreviation  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Abbreviations as Abbreviations  # FORWARD  # noqa  # fmt: skip  # isort: skip
