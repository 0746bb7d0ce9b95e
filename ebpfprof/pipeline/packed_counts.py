# FORWARD MODULE ebpfprof.pipeline.counts
from ebpfprof.pipeline.counts import StackParts as StackParts  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import StackKey as StackKey  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import Identity as Identity  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import _ROW as _ROW  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import _COMPLETE as _COMPLETE  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import parts_of as parts_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import Count as Count  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.pipeline.counts import PackedCounts as PackedCounts  # FORWARD  # noqa  # fmt: skip  # isort: skip
