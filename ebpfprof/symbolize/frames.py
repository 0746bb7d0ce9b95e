# FORWARD MODULE ebpfprof.symbolize.symbolizer
from ebpfprof.symbolize.symbolizer import Symbolizer as Symbolizer  # FORWARD  # noqa  # fmt: skip  # isort: skip
