# FORWARD MODULE ebpfprof.store.window
from ebpfprof.store.window import WindowSelection as WindowSelection  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.window import Coverage as Coverage  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.window import WindowSource as WindowSource  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.window import Selection as Selection  # FORWARD  # noqa  # fmt: skip  # isort: skip
