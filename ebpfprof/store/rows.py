# FORWARD MODULE ebpfprof.store.blocks
from ebpfprof.store.blocks import FOREIGN_ROW_ERRORS as FOREIGN_ROW_ERRORS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import row_of as row_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import RowSums as RowSums  # FORWARD  # noqa  # fmt: skip  # isort: skip
