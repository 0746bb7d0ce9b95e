# FORWARD MODULE ebpfprof.store.archive
from ebpfprof.store.archive import _MAX_ROWS_IN_MEMORY as _MAX_ROWS_IN_MEMORY  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.archive import roll_up as roll_up  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.archive import _summed as _summed  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.archive import _packed as _packed  # FORWARD  # noqa  # fmt: skip  # isort: skip
