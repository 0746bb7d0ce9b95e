# FORWARD MODULE ebpfprof.store.blocks
from ebpfprof.store.blocks import FOREIGN_ROW_ERRORS as FOREIGN_ROW_ERRORS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _ROW_TAG as _ROW_TAG  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _STACK_TAG as _STACK_TAG  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _LANE_BITS as _LANE_BITS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _VALUE_MASK as _VALUE_MASK  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _SIGN as _SIGN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _CACHED_VALUES as _CACHED_VALUES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _rows_message as _rows_message  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _Rows as _Rows  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _length as _length  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import row_of as row_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import RowSums as RowSums  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _framed as _framed  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _field_end as _field_end  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _values_field as _values_field  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _lanes as _lanes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.store.blocks import _field_of_lanes as _field_of_lanes  # FORWARD  # noqa  # fmt: skip  # isort: skip
