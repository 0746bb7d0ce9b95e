# FORWARD MODULE ebpfprof.symbolize.dwarf.entries
from ebpfprof.symbolize.dwarf.entries import _MAX_FIELDS as _MAX_FIELDS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import _MAX_CODE as _MAX_CODE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import _MAX_TABLE_BYTES as _MAX_TABLE_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Entry as Entry  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Abbreviation as Abbreviation  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Abbreviations as Abbreviations  # FORWARD  # noqa  # fmt: skip  # isort: skip
