# FORWARD MODULE ebpfprof.export.spool
from ebpfprof.export.spool import VERSION as VERSION  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.spool import DRAFT_ENDING as DRAFT_ENDING  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.spool import HEADER_BYTES as HEADER_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.spool import write_batch_file as write_batch_file  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.spool import read_batch_file as read_batch_file  # FORWARD  # noqa  # fmt: skip  # isort: skip
