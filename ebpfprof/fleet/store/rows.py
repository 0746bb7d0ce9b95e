"""A row is a pprof sample with its fields in a fixed order: values, stack, labels.

Rows under the same definitions can therefore be summed as bytes, without a look at their frames.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ebpfprof.fleet.store.batches import DamagedError
from ebpfprof.profile.schema import SampleMessage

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


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


_length = lru_cache(1024)(varint)


def row_of(values: tuple[int, ...], location_ids: bytes, labels: bytes) -> bytes:
    return b"".join(
        (_values_field(values), _STACK_TAG, _length(len(location_ids)), location_ids, labels)
    )


def join(rows: Iterable[bytes]) -> bytes:
    joined: bytes = _Rows(row=rows).SerializeToString()
    return joined


class Sums:
    def __init__(self) -> None:
        self._by_stack_and_labels: dict[bytes, int] = {}
        self._width = 0

    def __len__(self) -> int:
        return len(self._by_stack_and_labels)

    def add(self, joined_rows: bytes) -> None:
        sums = self._by_stack_and_labels
        try:
            rows = _Rows.FromString(joined_rows).row
            for row in rows:
                end = 2 + row[1]
                key = row[end:]
                sums[key] = sums.get(key, 0) + _lanes(row[:end])
            if rows:
                self._width = len(SampleMessage.FromString(rows[0]).value)
        except (DecodeError, IndexError):
            raise DamagedError from None

    def rows(self) -> Iterator[bytes]:
        return self._rows_of(self._by_stack_and_labels)

    def rows_by_labels(self) -> Iterator[bytes]:
        """Without their stacks."""
        sums: Counter[bytes] = Counter()
        for key, lanes in self._by_stack_and_labels.items():
            sums[key[_labels_start(key) :]] += lanes
        return self._rows_of(sums)

    def rows_by_stack(self, is_wanted: Callable[[bytes], bool]) -> Iterator[bytes]:
        """Those whose labels are wanted, without them."""
        sums: dict[bytes, int] = {}
        for key, lanes in self._by_stack_and_labels.items():
            start = _labels_start(key)
            if is_wanted(key[start:]):
                stack = key[:start]
                sums[stack] = sums.get(stack, 0) + lanes
        return self._rows_of(sums)

    def _rows_of(self, sums: dict[bytes, int]) -> Iterator[bytes]:
        return (_field_of_lanes(lanes, self._width) + key for key, lanes in sums.items())


def _labels_start(key: bytes) -> int:
    length, at = key[1] & 0x7F, 1
    while key[at] > 0x7F:
        length |= (key[at + 1] & 0x7F) << 7 * at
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
