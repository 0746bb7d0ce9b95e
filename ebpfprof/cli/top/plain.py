"""A table after each window, for pipes and files."""

import locale
import os
import select
import time
from collections.abc import Iterator

from ebpfprof.cli.top import wording
from ebpfprof.cli.top.cells import Alphabet, Line, Span
from ebpfprof.cli.top.feed import Feed
from ebpfprof.cli.top.rows import rows_of
from ebpfprof.cli.top.state import State
from ebpfprof.cli.top.tables import Table
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.session.signals import StopSignals

_STDOUT = 1
_BUSIEST = 5


def watch(state: State, feed: Feed, stops: StopSignals, limit: int) -> None:
    """Until the end, or until nobody reads."""
    printed = 0
    while not feed.stopped_by:
        if feed.wait([stops.fd]):  # the signal is left waiting, for `print_table` to see
            feed.stop()
        if feed.windows > printed and not print_table(state, stops, limit):
            return
        printed = feed.windows


def print_table(state: State, stops: StopSignals, limit: int) -> bool:
    """False if nobody reads. A reader that stalls cannot keep a signal from stopping us."""
    encoding = locale.getpreferredencoding()
    lines = _lines(state, Alphabet(encoding), limit)
    text = "".join(f"{''.join(span.text for span in line).rstrip()}\n" for line in lines)
    data = memoryview(text.encode(encoding))
    poller = select.poll()
    poller.register(_STDOUT, select.POLLOUT)
    poller.register(stops.fd, select.POLLIN)
    while data:
        if _STDOUT not in dict(poller.poll()):
            return False
        try:
            data = data[os.write(_STDOUT, data[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            return False
        except OSError as error:
            raise ProfilerError(f"cannot write the table: {reason_of(error)}") from None
    return True


def _lines(state: State, alphabet: Alphabet, limit: int) -> Iterator[Line]:
    yield [
        Span(f"{time.strftime('%H:%M:%S')}  {wording.span_text(state)}: "),
        *wording.health(state),
    ]
    for view, most in ((state.processes, _BUSIEST), (state.functions, limit or None)):
        if rows := rows_of(state, view)[:most]:
            table = Table(state, view, rows, alphabet, None)
            yield from (table.heading(), *map(table.line, rows))
    yield []
