"""timed_replay.py TIMES ARGUMENT...: `ebpfprof ARGUMENT...`, with a stopwatch on what it replays.

It writes two CPU times to the file TIMES: that of reading events, and that of all else meanwhile.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from time import process_time

from ebpfprof import replay
from ebpfprof.capture.raw.reader import RawReader
from ebpfprof.cli.main import main
from ebpfprof.events import Event


class TimedReader:
    times: Path

    def __init__(self, *arguments: object) -> None:
        self._reader = RawReader(*arguments)

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)

    def events(self) -> Iterator[Event]:
        start, unwinding_s = process_time(), 0.0
        for event in self._reader.events():
            before = process_time()
            yield event
            unwinding_s += process_time() - before
        self.times.write_text(f"{process_time() - start - unwinding_s} {unwinding_s}")


if __name__ == "__main__":
    TimedReader.times = Path(sys.argv.pop(1))
    replay.RawReader = TimedReader
    sys.exit(main())
