# FORWARD MODULE ebpfprof.symbolize.symbol_names
from ebpfprof.symbolize.symbol_names import _MAX_REMEMBERED as _MAX_REMEMBERED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import _SOURCE_ENDINGS as _SOURCE_ENDINGS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import _NOTHING as _NOTHING  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import name_addresses as name_addresses  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import name_in_file as name_in_file  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import source_file_of as source_file_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import _is_stub as _is_stub  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbol_names import Namer as Namer  # FORWARD  # noqa  # fmt: skip  # isort: skip
