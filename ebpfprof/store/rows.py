"""Rows: pprof samples with their fields in a fixed order, which is values, stack, labels.

Rows with the same definitions can therefore be summed as bytes, without decoding their frames.
"""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.native import BytesWriter, append, i32, i64, read_i64_le, vec, write_i64_le
from ebpfprof.profile.readers.common import CUT_OR_FOREIGN, MalformedError
from ebpfprof.profile.readers.fields import Fields, signed
from ebpfprof.profile.readers.pprof_reader import LOCATION_IDS, SAMPLE, VALUES
from ebpfprof.profile.wire import Message

# What rows are grouped by.
BY_STACK: Final = 1
BY_LABELS: Final = 2
BY_BOTH: Final = 3

_BATCH_ROWS: Final = 256
_WORD_BYTES: Final = 8
_WORDS_PER_CACHE_LINE: Final = 8
_FIRST_SLOTS: Final = 1 << 10
_MIXER: Final = 0x1E3779B97F4A7C15
_HASH_MASK: Final = (1 << 62) - 1
# The words of an entry. The key's own words follow the sums.
_HASH: Final = 0
_KEY_LENGTH: Final = 1
_SUMS: Final = 2


class RowWriter:
    def __init__(self) -> None:
        self._rows, self._row, self._values = Message(), Message(), Message()

    def add(self, values: tuple[int, ...], location_ids: bytes, labels: bytes) -> None:
        self._add_values(values)
        self._row.part(LOCATION_IDS >> 3, location_ids)
        self._finish(labels)

    def add_encoded(self, values: tuple[int, ...], other_fields: bytes) -> None:
        self._add_values(values)
        self._finish(other_fields)

    def take(self) -> bytes:
        return self._rows.take()

    def _add_values(self, values: tuple[int, ...]) -> None:
        for value in values:
            self._values.varint(value)
        self._row.nest(VALUES >> 3, self._values)

    def _finish(self, fields: bytes) -> None:
        self._row.fields(fields)
        self._rows.nest(SAMPLE >> 3, self._row)


class _Row:
    """Where a row's values and key lie in its block."""

    def __init__(self) -> None:
        self.values_start: i64 = 0
        self.values_end: i64 = 0
        self.key_start: i64 = 0
        self.key_end: i64 = 0
        self.hash: i64 = 0


class RowSums:
    """Sums the values of rows by a key, which is part of the row.

    A day has millions of rows, and their time goes into cache misses. A dict takes six in a row
    for each. This hash table takes two, and overlaps them for a batch of rows.
    Raises MalformedError for rows that no agent wrote.
    """

    def __init__(self, grouping: i64) -> None:
        self._grouping = grouping
        self._batch = [_Row() for _ in range(_BATCH_ROWS)]
        self._prefetched: i64 = 0
        self._width: i64 = 0
        self._clear()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, rows: bytes, is_wanted: Callable[[bytes], bool] | None = None) -> None:
        """`is_wanted` filters rows by their encoded labels."""
        fields, values = Fields(rows), Fields(rows)
        while batch := self._read_batch(fields, is_wanted):
            self._prefetch(batch)
            for row in batch:
                values.at, values.end = row.values_start, row.values_end
                sums = self._entry_of(row, rows) + _SUMS
                words = self._words
                for index in range(sums, sums + self._width):
                    words[index] = signed(int(words[index]) + values.varint())

    def take(self) -> bytes:
        """Returns the sums as rows, and starts again."""
        rows, key, words = RowWriter(), BytesWriter(), self._words
        for number in range(i64(len(self._entries)) - 1, -1, -1):
            entry = self._entries[number]
            key_start, length = entry + _SUMS + self._width, words[entry + _KEY_LENGTH]
            key.truncate(0)
            for offset in range(0, length, _WORD_BYTES):
                write_i64_le(key, words[key_start + offset // _WORD_BYTES])
            key.truncate(length)
            sums = [int(words[index]) for index in range(entry + _SUMS, key_start)]
            rows.add_encoded(tuple(sums), key.getvalue())
        self._clear()
        return rows.take()

    def _clear(self) -> None:
        self._words = vec[i64]([0])  # all entries, end to end; none starts at 0
        self._entries = vec[i64]()  # where each starts
        self._slots = vec[i32]([0] * _FIRST_SLOTS)  # the same, by hash; at most a quarter full

    def _read_batch(self, fields: Fields, is_wanted: Callable[[bytes], bool] | None) -> list[_Row]:
        data, inner = fields.data, Fields(fields.data)
        count = 0
        while count < _BATCH_ROWS and (key := fields.next_key()):
            if key != SAMPLE:
                continue
            row = self._batch[count]
            inner.enter(fields)
            _expect(inner, VALUES)
            row.values_start, row.values_end = inner.start, inner.at
            _expect(inner, LOCATION_IDS)
            if is_wanted is None or is_wanted(data[inner.at : inner.end]):
                row.key_start = row.values_end if self._grouping & BY_STACK else inner.at
                row.key_end = inner.end if self._grouping & BY_LABELS else inner.at
                row.hash = _hash(data, row.key_start, row.key_end)
                count += 1
        return self._batch[:count]

    def _prefetch(self, batch: list[_Row]) -> None:
        """No load here depends on another row's, so the CPU waits for many at once."""
        slots, words = self._slots, self._words
        last_slot, last_word = i64(len(slots)) - 1, i64(len(words)) - 1
        for row in batch:
            entry = i64(slots[row.hash & last_slot])
            self._prefetched ^= words[entry] ^ words[min(entry + _WORDS_PER_CACHE_LINE, last_word)]

    def _entry_of(self, row: _Row, data: bytes) -> i64:
        last_slot = i64(len(self._slots)) - 1
        slot = row.hash & last_slot
        while entry := i64(self._slots[slot]):
            if self._has_key(entry, row, data):
                return entry
            slot = slot + 1 & last_slot
        return self._add_entry(row, data)

    def _has_key(self, entry: i64, row: _Row, data: bytes) -> bool:
        words, index = self._words, entry + _SUMS + self._width
        if words[entry + _KEY_LENGTH] != row.key_end - row.key_start:
            return False
        for at in range(row.key_start, row.key_end, _WORD_BYTES):
            if words[index] != _word(data, at, row.key_end):
                return False
            index += 1
        return True

    def _add_entry(self, row: _Row, data: bytes) -> i64:
        if len(self._entries) == 0:  # each varint has one byte without the high bit
            self._width = sum(byte < 0x80 for byte in data[row.values_start : row.values_end])
        entry: i64 = len(self._words)
        words = append(append(self._words, row.hash), row.key_end - row.key_start)
        for _ in range(self._width):
            words = append(words, 0)
        for at in range(row.key_start, row.key_end, _WORD_BYTES):
            words = append(words, _word(data, at, row.key_end))
        self._words, self._entries = words, append(self._entries, entry)
        if 4 * len(self._entries) <= len(self._slots):
            self._place(entry)
        else:
            self._slots = vec[i32]([0] * (2 * len(self._slots)))
            for each in self._entries:
                self._place(each)
        return entry

    def _place(self, entry: i64) -> None:
        last_slot = i64(len(self._slots)) - 1
        slot = self._words[entry + _HASH] & last_slot
        while self._slots[slot]:
            slot = slot + 1 & last_slot
        self._slots[slot] = i32(entry)


def _expect(fields: Fields, key: i64) -> None:
    if fields.next_key() != key:
        raise MalformedError(CUT_OR_FOREIGN)


def _word(data: bytes, at: i64, end: i64) -> i64:
    """The eight bytes at `at`, with zeros for those from `end` on."""
    if at + _WORD_BYTES > i64(len(data)):
        return int.from_bytes(data[at:end], "little")
    word = read_i64_le(data, at)
    return word if at + _WORD_BYTES <= end else word & (1 << 8 * (end - at)) - 1


def _hash(data: bytes, start: i64, end: i64) -> i64:
    mixed: i64 = 0
    for at in range(start, end, _WORD_BYTES):
        word = mixed ^ _word(data, at, end)
        mixed = (word ^ word >> 32) * _MIXER & _HASH_MASK
    return mixed >> 30
