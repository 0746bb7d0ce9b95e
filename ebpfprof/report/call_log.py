"""The log of calls, as nested text and as a timeline in the Trace Event format."""

import json
from collections.abc import Iterator

from ebpfprof.modes.trace.calls import WITHOUT_TIME, CallEnding, CallLog, CallTrack, LoggedCall
from ebpfprof.report.amounts import latency_text
from ebpfprof.text import printable
from ebpfprof.uprobes.planning.trace_tables import TracedFunction

_MAX_INDENT = 200  # levels; beyond it a deep recursion's log would be all spaces
_FIRST_FIBER_ID = 1 << 22  # above every thread's


def text(log: CallLog, traced: list[TracedFunction], start: int) -> Iterator[bytes]:
    names = [printable(function.unique_name) for function in traced]
    for track, calls in log.calls():
        process = f"process {track.pid} ({track.process_name})"
        yield f"# {printable(process)}, {printable(_title(track))}\n".encode()
        for line in _lines(calls, names, start):
            yield line.encode()
        yield b"\n"


def _lines(calls: Iterator[LoggedCall], names: list[str], origin: int) -> Iterator[str]:
    def line(time: int, call: LoggedCall, code: str, ends: bool) -> str:
        is_timed = ends and call.ending not in WITHOUT_TIME
        duration = latency_text(call.duration) if is_timed else ""
        indent = "  " * min(call.depth, _MAX_INDENT)
        tail = _end_of(call, names[call.function] if code == "}" else "") if ends else ""
        return f"{(time - origin) / 1e9:12.6f} {duration:>11} | {indent}{code}{tail}\n"

    callers: list[LoggedCall] = []
    following = next(calls, None)
    while call := following:
        following = next(calls, None)
        depth = following.depth if following else 0
        code = f"{names[call.function]}({call.arguments})"
        if depth > call.depth:
            callers.append(call)
        yield line(call.start, call, code + " {" * (depth > call.depth), depth <= call.depth)
        while callers and callers[-1].depth >= depth:
            caller = callers.pop()
            yield line(max(caller.start + caller.duration, call.start), caller, "}", True)


def _end_of(call: LoggedCall, name: str) -> str:
    remarks = [name] if name else []
    if call.has_tail_called:
        remarks.append("tail call")
    if call.ending is not CallEnding.RETURNED:
        remarks.append(call.ending)
    result = f" = {call.result}" if call.result else ""
    return result + ";" * (not name) + (f" /* {', '.join(remarks)} */" if remarks else "")


def timeline(log: CallLog, traced: list[TracedFunction], start: int) -> Iterator[bytes]:
    yield b'{"displayTimeUnit": "ns", "traceEvents": ['
    for number, event in enumerate(_events(log, traced, start)):
        yield (",\n" if number else "\n").encode() + json.dumps(event).encode()
    yield b"\n]}\n"


def _events(log: CallLog, traced: list[TracedFunction], origin: int) -> Iterator[dict[str, object]]:
    for number, (track, calls) in enumerate(log.calls()):
        place = {"pid": track.pid, "tid": _FIRST_FIBER_ID + number if track.fiber else track.tid}
        yield {"ph": "M", "name": "process_name", **place, "args": {"name": track.process_name}}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": _title(track)}}
        for call in calls:
            details = {
                "arguments": call.arguments,
                "result": call.result,
                "tail_call": call.has_tail_called,
                "ending": call.ending is not CallEnding.RETURNED and call.ending,
            }
            yield {
                "ph": "X",
                "name": traced[call.function].unique_name,
                **place,
                "ts": (call.start - origin) / 1e3,
                "dur": call.duration / 1e3,
                "args": {key: value for key, value in details.items() if value},
            }


def _title(track: CallTrack) -> str:
    thread = f"thread {track.tid} ({track.thread_name})"
    return f"stack {track.fiber}, first seen on {thread}" if track.fiber else thread
