# FORWARD MODULE ebpfprof.binary.symbols
from ebpfprof.binary.symbols import Symbol as Symbol  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import SymbolTable as SymbolTable  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import symbol_table as symbol_table  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import find_symbols as find_symbols  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import own_symbols as own_symbols  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import first_table as first_table  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.symbols import exported_symbols as exported_symbols  # FORWARD  # noqa  # fmt: skip  # isort: skip
