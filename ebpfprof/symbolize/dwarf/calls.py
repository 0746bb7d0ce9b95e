# FORWARD MODULE ebpfprof.symbolize.dwarf.functions
from ebpfprof.symbolize.dwarf.functions import MAX_INLINE_DEPTH as MAX_INLINE_DEPTH  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import Call as Call  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.symbolize.dwarf.functions import innermost_calls as innermost_calls  # FORWARD  # noqa  # fmt: skip  # isort: skip
