# FORWARD MODULE ebpfprof.linux.signal_mask
from ebpfprof.linux.signal_mask import blocked_by_us as blocked_by_us  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.linux.signal_mask import block as block  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.linux.signal_mask import restore as restore  # FORWARD  # noqa  # fmt: skip  # isort: skip
