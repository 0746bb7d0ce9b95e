# FORWARD MODULE ebpfprof.symbolize.dwarf.functions
from ebpfprof.symbolize.dwarf.functions import C_LANGUAGES as C_LANGUAGES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import Declaration as Declaration  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import Declarations as Declarations  # FORWARD  # noqa  # fmt: skip  # isort: skip
