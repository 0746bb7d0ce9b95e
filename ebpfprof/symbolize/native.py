# FORWARD MODULE ebpfprof.symbolize.symbol_names
from ebpfprof.symbolize.symbol_names import name_in_file as name_in_file  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import source_file_of as source_file_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import Namer as Namer  # FORWARD  # noqa  # fmt: skip  # isort: skip
