# FORWARD MODULE ebpfprof.unwind.unwinder
from ebpfprof.unwind.unwinder import _COMPLETE as _COMPLETE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.unwinder import _MAX_FRAME_BYTES as _MAX_FRAME_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.unwinder import _DOUBTFUL_AT_A_LEAF as _DOUBTFUL_AT_A_LEAF  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.unwinder import Walk as Walk  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.unwind.unwinder import Walker as Walker  # FORWARD  # noqa  # fmt: skip  # isort: skip
