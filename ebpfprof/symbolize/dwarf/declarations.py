# FORWARD MODULE ebpfprof.symbolize.dwarf.functions
from ebpfprof.symbolize.dwarf.functions import _MAX_REFERENCES as _MAX_REFERENCES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import _MAX_SCOPES as _MAX_SCOPES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import C_LANGUAGES as C_LANGUAGES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import Declaration as Declaration  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import Declarations as Declarations  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import _is_function as _is_function  # FORWARD  # noqa  # fmt: skip  # isort: skip
