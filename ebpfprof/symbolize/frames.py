# FORWARD MODULE ebpfprof.symbolize.symbolizer
from ebpfprof.symbolize.symbolizer import _DWARF_FOOTPRINT as _DWARF_FOOTPRINT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import Symbolizer as Symbolizer  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import _Sources as _Sources  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import _without_lines as _without_lines  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import _source_frames as _source_frames  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import _Functions as _Functions  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.symbolizer import _named as _named  # FORWARD  # noqa  # fmt: skip  # isort: skip
