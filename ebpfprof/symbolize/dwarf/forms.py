# FORWARD MODULE ebpfprof.symbolize.dwarf.entries
from ebpfprof.symbolize.dwarf.entries import CONSTANT as CONSTANT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import ADDRESS as ADDRESS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import ADDRESS_INDEX as ADDRESS_INDEX  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import TEXT_HERE as TEXT_HERE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import TEXT_OFFSET as TEXT_OFFSET  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import TEXT_INDEX as TEXT_INDEX  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import LINE_TEXT_OFFSET as LINE_TEXT_OFFSET  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import SUPPLEMENT_TEXT_OFFSET as SUPPLEMENT_TEXT_OFFSET  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import UNIT_REFERENCE as UNIT_REFERENCE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import FILE_REFERENCE as FILE_REFERENCE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import SUPPLEMENT_REFERENCE as SUPPLEMENT_REFERENCE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import LIST_INDEX as LIST_INDEX  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import OTHER as OTHER  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import IMPLICIT_CONST as IMPLICIT_CONST  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Value as Value  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Encoding as Encoding  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.entries import Field as Field  # FORWARD  # noqa  # fmt: skip  # isort: skip
