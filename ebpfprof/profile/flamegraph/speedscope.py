"""Writes speedscope's own format: all threads together, and then the busiest one by one."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

from ebpfprof import __version__
from ebpfprof.profile.flamegraph import captions
from ebpfprof.profile.flamegraph.frames import FrameKey, GraphFrame, key_of, stack_encoder
from ebpfprof.profile.memo import Memo
from ebpfprof.profile.model import Function, Labels, Profile, Sample, ValueType
from ebpfprof.profile.stacks import Numbering
from ebpfprof.text import printable

MAX_THREADS = 100  # speedscope builds every profile on opening, and lists them all in one menu

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_UNITS = ("nanoseconds", "microseconds", "milliseconds", "seconds", "bytes")

_Rows = list[tuple[bytes, Sample]]
_Part = tuple[str, ValueType, Counter[bytes]]


def encode(profile: Profile) -> Iterator[bytes]:
    numbers: Numbering[FrameKey] = Numbering()
    functions: dict[FrameKey, Function] = {}

    def encode_frame(frame: GraphFrame) -> bytes:
        key = key_of(frame)
        functions.setdefault(key, frame.function)
        return b"%d," % numbers.number(key)

    encoder = stack_encoder(lambda frames: b"".join(map(encode_frame, frames)))
    rows = [(encoder.encoded(sample), sample) for sample in profile.samples]
    # speedscope shows the name of the file's only profile, or else that of the chosen one.
    notes = "".join(f" · {note}" for note in captions.notes(profile))
    head = {
        "$schema": _SCHEMA,
        "exporter": f"ebpfprof@{__version__}",
        "name": captions.title(profile) + notes,
        "activeProfileIndex": 0,
        "shared": {"frames": [_frame(function) for function in functions.values()]},
    }
    yield _left_open(head) + b',"profiles":['
    for number, (name, measure, weights) in enumerate(_parts(profile, rows)):
        yield (b",\n" if number else b"\n") + _sampled(name + notes, measure, weights)
    yield b"]}\n"


def _parts(profile: Profile, rows: _Rows) -> Iterator[_Part]:
    types, default = profile.sample_types, profile.default_type
    is_difference = captions.has_two_sides(profile)
    # A count of samples beside their weight would draw the same picture again.
    others = [n for n, measure in enumerate(types) if n != default and measure.name != "samples"]
    for column in (default, *others):
        name = printable(types[column].name)
        if is_difference:  # speedscope refuses negative weights
            yield f"{name}, after", types[column], _weights(rows, column)
            yield f"{name}, before", types[column], _weights(rows, column, sign=-1)
        else:
            yield name, types[column], _weights(rows, column)
    if not is_difference and len(threads := _by_thread(rows)) > 1:
        parts = [(name, types[default], _weights(own, default)) for name, own in threads.items()]
        busy = [part for part in parts if part[2]]
        yield from sorted(busy, key=lambda part: -part[2].total())[:MAX_THREADS]


def _by_thread(rows: _Rows) -> dict[str, _Rows]:
    names = Memo[Labels, str](lambda labels: _thread_name(dict(labels)))
    threads = defaultdict(list)
    for row in rows:
        threads[names[row[1].labels]].append(row)
    return threads


def _thread_name(labels: dict[str, str | int]) -> str:
    names = dict.fromkeys(str(labels[key]) for key in ("comm", "thread") if key in labels)
    ids = ", ".join(f"{key} {labels[key]}" for key in ("pid", "tid") if key in labels)
    return printable(" / ".join(names) + (f" ({ids})" if ids else "")).strip() or "no thread"


def _weights(rows: _Rows, column: int, sign: int = 1) -> Counter[bytes]:
    weights: Counter[bytes] = Counter()
    for stack, sample in rows:
        if (weight := sign * sample.values[column]) > 0:
            weights[stack] = weights.get(stack, 0) + weight
    return weights


def _sampled(name: str, measure: ValueType, weights: Counter[bytes]) -> bytes:
    """Samples have no order. Sorting them makes speedscope's time view a flame graph."""
    stacks = sorted(weights)
    head = {
        "type": "sampled",
        "name": name,
        "unit": measure.unit if measure.unit in _UNITS else "none",
        "startValue": 0,
        "endValue": weights.total(),
        "weights": [weights[stack] for stack in stacks],
    }
    samples = b",".join([b"[%b]" % stack[:-1] for stack in stacks])
    return b'%b,"samples":[%b]}' % (_left_open(head), samples)


def _frame(function: Function) -> dict[str, str | int]:
    place: dict[str, str | int] = {"file": printable(function.file), "line": function.start_line}
    return {"name": printable(function.name), **{key: at for key, at in place.items() if at}}


def _left_open(fields: object) -> bytes:
    """Encodes a JSON object without its closing brace, so that more fields can follow."""
    return json.dumps(fields, separators=(",", ":")).encode()[:-1]
