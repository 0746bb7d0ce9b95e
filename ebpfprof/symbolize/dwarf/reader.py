# FORWARD MODULE ebpfprof.binary.reader
from ebpfprof.binary.reader import MAX_TEXT_BYTES as MAX_TEXT_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.reader import Reader as Reader  # FORWARD  # noqa  # fmt: skip  # isort: skip
