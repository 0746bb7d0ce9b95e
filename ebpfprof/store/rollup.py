# FORWARD MODULE ebpfprof.store.archive
from ebpfprof.store.archive import roll_up as roll_up  # FORWARD  # noqa  # fmt: skip  # isort: skip
