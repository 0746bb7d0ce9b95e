"""Reads protobuf and pprof from their bytes, without our schema or the protobuf package."""

from collections import defaultdict
from typing import NamedTuple


def _varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


class Message:
    def __init__(self, data):
        self.fields, at = defaultdict(list), 0
        while at < len(data):
            tag, at = _varint(data, at)
            value, at = _varint(data, at)
            if tag & 7:
                assert tag & 7 == 2
                assert at + value <= len(data)
                value, at = data[at : at + value], at + value
            self.fields[tag >> 3].append(value)

    def number(self, field):
        return (self.fields[field] or [0])[-1]

    def bytes(self, field):
        return (self.fields[field] or [b""])[-1]

    def text(self, field):
        return self.bytes(field).decode()

    def messages(self, field):
        return [Message(data) for data in self.fields[field]]

    def packed(self, field):
        data, at = b"".join(self.fields[field]), 0
        while at < len(data):
            value, at = _varint(data, at)
            yield value


class PprofSample(NamedTuple):
    stack: tuple  # names, leaf first
    values: tuple
    labels: dict


class Pprof:
    def __init__(self, data):
        message = Message(data)
        strings = [text.decode() for text in message.fields[6]]
        assert strings[0] == ""

        def value_type(entry):
            return f"{strings[entry.number(1)]}:{strings[entry.number(2)]}"

        tables = [{e.number(1): e for e in message.messages(field)} for field in (3, 4, 5)]
        mappings, locations, functions = tables
        assert all(location.number(2) in {0, *mappings} for location in locations.values())
        names = {
            number: [strings[functions[line.number(1)].number(2)] for line in location.messages(4)]
            for number, location in locations.items()
        }
        self.has_sequential_ids = all(list(t) == list(range(1, len(t) + 1)) for t in tables)
        self.sample_types = [value_type(entry) for entry in message.messages(1)]
        self.period_type = value_type(Message(message.bytes(11)))
        self.time_ns, self.duration_ns = message.number(9), message.number(10)
        self.samples = [
            PprofSample(
                tuple(name for number in sample.packed(1) for name in names[number]),
                tuple(sample.packed(2)),
                {strings[pair.number(1)]: strings[pair.number(2)] for pair in sample.messages(3)},
            )
            for sample in message.messages(2)
        ]
