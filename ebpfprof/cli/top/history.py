# FORWARD MODULE ebpfprof.top.history
from ebpfprof.top.history import _MAX_PARTS as _MAX_PARTS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import _SPARE_NAMES as _SPARE_NAMES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import Window as Window  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import Scope as Scope  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import History as History  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import _narrowed as _narrowed  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.top.history import _merged as _merged  # FORWARD  # noqa  # fmt: skip  # isort: skip
