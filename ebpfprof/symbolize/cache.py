# FORWARD MODULE ebpfprof.symbolize.symbolizer
from ebpfprof.symbolize.symbolizer import _MAX_BYTES as _MAX_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import SymbolizerCache as SymbolizerCache  # FORWARD  # noqa  # fmt: skip  # isort: skip
