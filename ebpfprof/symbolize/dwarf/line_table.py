# FORWARD MODULE ebpfprof.symbolize.dwarf.lines
from ebpfprof.symbolize.dwarf.lines import _MAX_PATHS as _MAX_PATHS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import _PATH as _PATH  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import _DIRECTORY_INDEX as _DIRECTORY_INDEX  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import _Path as _Path  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import LineTable as LineTable  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import _listed as _listed  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.lines import _described as _described  # FORWARD  # noqa  # fmt: skip  # isort: skip
