"""A row is a pprof sample with its fields in a fixed order: values, stack, labels.

Rows under the same definitions can therefore be summed as bytes, without a look at their frames.
"""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ebpfprof.profile.schema import SampleMessage
from ebpfprof.store.varint import varint

# What rows raise that have the right checksum, but that we did not write.
FOREIGN_ROW_ERRORS = (DecodeError, IndexError)

_ROW_TAG = b"\x12"
_STACK_TAG = b"\x0a"
_LANE_BITS = 96  # a row's values lie side by side in one integer, with room for their carries
_VALUE_MASK = (1 << 64) - 1
_SIGN = 1 << 63
_CACHED_VALUES = 4096


def _rows_message() -> Any:
    """A profile whose samples stay bytes."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="rows.proto")
    file.message_type.add(name="Rows").field.add(
        name="row", number=2, type=field.TYPE_BYTES, label=field.LABEL_REPEATED
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Rows"))


_Rows = _rows_message()


_length = lru_cache(1024)(varint)


def row_of(values: tuple[int, ...], location_ids: bytes, labels: bytes) -> bytes:
    stack = _STACK_TAG + _length(len(location_ids)) + location_ids
    return _framed(_values_field(values) + stack + labels)


class Sums:
    """Each way of adding says which part of a row tells it from the others."""

    def __init__(self) -> None:
        self._sums: dict[bytes, int] = {}
        self._width = 0

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, rows: bytes) -> None:
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            key = row[stack_start:]
            sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def add_by_labels(self, rows: bytes) -> None:
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            key = row[_field_end(row, stack_start) :]
            sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def add_by_stack(self, rows: bytes, is_wanted: Callable[[bytes], bool] | None) -> None:
        """`is_wanted` judges a row's labels."""
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            labels_start = _field_end(row, stack_start)
            if is_wanted is None or is_wanted(row[labels_start:]):
                key = row[stack_start:labels_start]
                sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def take(self) -> bytes:
        """The sums as rows. They are forgotten one by one, so that none is held twice."""
        rows = io.BytesIO()
        while self._sums:
            key, lanes = self._sums.popitem()
            rows.write(_framed(_field_of_lanes(lanes, self._width) + key))
        self._sums = {}
        return rows.getvalue()

    def _split(self, rows: bytes) -> list[bytes]:
        split: list[bytes] = _Rows.FromString(rows).row[:]
        if split:
            self._width = len(SampleMessage.FromString(split[0]).value)
        return split


def _framed(row: bytes) -> bytes:
    return _ROW_TAG + _length(len(row)) + row


def _field_end(row: bytes, start: int) -> int:
    length = row[start + 1]
    if length <= 0x7F:
        return start + 2 + length
    length, at = length & 0x7F, start + 1
    while row[at] > 0x7F:
        length |= (row[at + 1] & 0x7F) << 7 * (at - start)
        at += 1
    return at + 1 + length


@lru_cache(_CACHED_VALUES)
def _values_field(values: tuple[int, ...]) -> bytes:
    field: bytes = SampleMessage(value=values).SerializeToString()
    return field


@lru_cache(_CACHED_VALUES)
def _lanes(field: bytes) -> int:
    values = SampleMessage.FromString(field).value
    return sum((value & _VALUE_MASK) << _LANE_BITS * n for n, value in enumerate(values))


@lru_cache(_CACHED_VALUES)
def _field_of_lanes(lanes: int, width: int) -> bytes:
    unsigned = [lanes >> _LANE_BITS * n & _VALUE_MASK for n in range(width)]
    return _values_field(tuple((value ^ _SIGN) - _SIGN for value in unsigned))
