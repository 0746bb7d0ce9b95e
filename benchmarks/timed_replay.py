"""timed_replay.py TIMES ARGUMENT...: `ebpfprof ARGUMENT...`, with a stopwatch on what it replays.

It writes three CPU times to the file TIMES: of inflating the file, of decoding its records, and of
all else meanwhile.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from time import process_time

from ebpfprof.cli.main import main
from ebpfprof.events import Event
from ebpfprof.rawfile.reader import RawReader
from ebpfprof.session import replay


class TimedReader(RawReader):
    times: Path
    inflating_s = 0.0

    def _pieces(self) -> Iterator[bytes]:
        before = process_time()
        for piece in super()._pieces():
            self.inflating_s += process_time() - before
            yield piece
            before = process_time()

    def events(self) -> Iterator[Event]:
        start, unwinding_s = process_time(), 0.0
        for event in super().events():
            before = process_time()
            yield event
            unwinding_s += process_time() - before
        decoding_s = process_time() - start - unwinding_s - self.inflating_s
        self.times.write_text(f"{self.inflating_s} {decoding_s} {unwinding_s}")


if __name__ == "__main__":
    TimedReader.times = Path(sys.argv.pop(1))
    replay.RawReader = TimedReader
    sys.exit(main())
