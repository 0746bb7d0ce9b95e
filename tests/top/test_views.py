"""The state, keys and layout of `ebpfprof top`, on synthetic intervals and with no terminal."""

import ctypes
import gc
import locale
import random
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.profile.formats import FORMATS
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.top.history import History, Interval, Scope
from ebpfprof.top.keys import BINDINGS, press
from ebpfprof.top.layout import Charset, ScreenLayout, width_of
from ebpfprof.top.state import ORDERS, TopState, place_cursor, rows_of
from ebpfprof.top.totals import HistoryLimits, totals_of

MS = 1_000_000
CPU = ValueType("cpu", "nanoseconds")
UNUSUAL_NAMES = [
    "\x1b[2J\x9b\a\n",
    "漢字" * 60,
    "e" + "\u0301" * 500,
    "\u202eabc\udcff\0",
    "x" * 20_000,
]
WEB = {"main serve parse": 500, "main serve": 100, "main log parse": 200}
DB = {"start scan scan scan": 200}


def interval(processes, counts=CaptureCounts(), outcomes=None):  # noqa: B008
    """Takes milliseconds by stack, root first, by the process's name. Pids go from 1."""
    samples, mappings = [], []
    for pid, (comm, stacks) in enumerate(processes.items(), 1):
        mappings.append(Mapping(f"/bin/{comm}", 0, 1 << 20, 0, ""))
        labels = (("pid", pid), ("tid", pid), ("comm", comm), ("unwind", "complete"))
        for stack, ms in stacks.items():
            frames = [Location(Function(name, name), mappings[-1], 1) for name in stack.split(" ")]
            samples.append(Sample(frames[::-1], (ms * MS,), labels))
    profile = Profile((CPU,), 0, CPU, MS, 1, 1000 * MS, mappings, samples)
    return Interval(profile, totals_of(profile, counts, outcomes or {"complete": len(samples)}))


def state_of(*intervals, recent=2):
    state = TopState(History(recent))
    for each in intervals or [interval({"web": WEB, "db": DB})]:
        state.live.add(each)
    return state


def after(state, *keys):
    """Presses the keys, and returns the names in the table."""
    for key in keys:
        press(state, key)
    return [row.name for row in rows_of(state, state.view)] if state.view.page in ORDERS else None


def screen_lines(state, width=100, height=30, encoding="utf-8"):
    lines = ScreenLayout(state, Charset(encoding), width, height).lines()
    return ["".join(span.text for span in line) for line in lines]


def test_self_and_total_count_recursion_once():
    state = state_of()
    figures = {row.name: (row.own // MS, row.total // MS) for row in rows_of(state, state.view)}
    assert figures == {
        "parse": (700, 700),
        "scan": (200, 200),
        "serve": (100, 600),
        "main": (0, 800),
        "log": (0, 200),
        "start": (0, 200),
    }
    assert any(line.split()[:4] == ["10.0%", "0.10", "s", "60.0%"] for line in screen_lines(state))


def test_sorting():
    state = state_of()
    assert after(state)[:3] == ["parse", "scan", "serve"]
    assert after(state, ">")[:3] == ["main", "parse", "serve"]
    assert after(state, ">") == ["log", "main", "parse", "scan", "serve", "start"]
    assert after(state, "r") == ["start", "serve", "scan", "parse", "main", "log"]
    assert after(state, "right")[:2] == ["scan", "start"]
    assert after(state, "tab", "<") == ["db", "web"]


def test_the_filter_works_while_it_is_typed_and_can_be_cancelled():
    state = state_of()
    assert after(state, "/", *"WEB !ar") == ["serve", "main", "log"]
    assert after(state, "enter", "/", "ctrl-u", "q") == []
    assert not state.wants_to_quit
    assert after(state, "escape") == ["serve", "main", "log"]
    assert len(after(state, "escape")) == 6


def test_callers_and_callees_can_be_followed():
    state = state_of()
    after(state, "down", "down", "enter")
    calls = [(row.role, row.name, row.total // MS) for row in rows_of(state, state.view)]
    assert calls == [("caller", "main", 600), ("callee", "parse", 500)]
    assert after(state, "end", "enter") == ["serve", "log"]
    after(state, "t")
    state.live.add(interval({"web": {"main log parse": 900}}))
    assert after(state) == ["log", "serve"]
    assert after(state, "escape") == ["main", "parse"]


def test_narrowing_to_a_process():
    state = state_of()
    assert after(state, "tab", "down", "enter") == ["scan", "start"]
    assert "Only db (2)" in screen_lines(state)[2]
    assert "CPU 20%" in screen_lines(state)[1]
    assert len(after(state, "escape")) == 6


def test_recent_cumulative_pause_and_clear():
    state = state_of(*(interval({"web": {name: 100}}) for name in ("old", "later", "latest")))
    assert after(state) == ["later", "latest"]
    assert after(state, "t", " ") == ["later", "latest", "old"]
    state.live.add(interval({"web": {"new": 900, "old": 50}}))
    assert after(state) == ["later", "latest", "old"]
    assert after(state, " ") == ["new", "old", "later", "latest"]
    assert after(state, "z", "n")
    assert after(state, "z", "y") == []


def test_the_cursor_stays_on_its_function():
    state = state_of()
    after(state, "down")
    state.live.add(interval({"web": {"a": 900, "b": 800}}))
    assert place_cursor(state.view, rows_of(state, state.view)).name == "scan"


def test_losses_and_reasons_are_shown():
    outcomes = {"complete": 90, "copy-limit": 10, "kernel-only": 50}
    state = state_of(interval({"web": WEB}, CaptureCounts(lost=7, throttled=2), outcomes))
    assert "150 samples, 7 lost, 10.0% incomplete, 2 throttled" in screen_lines(state)[1]
    after(state, "i")
    assert any("copy-limit" in line and "--stack-limit" in line for line in screen_lines(state))


def test_saving_in_every_format_and_after_a_mistake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = state_of()
    for tabs in range(len(FORMATS)):
        after(state, "s", *["tab"] * tabs, "enter")
    assert {path.name.partition(".")[2] for path in tmp_path.iterdir()} == {e[1:] for e in FORMATS}
    assert (tmp_path / "profile.pb.gz").exists()
    after(state, "s", "ctrl-u", *"no/such.folded", "enter")
    assert "folder does not exist" in screen_lines(state)[-2]
    after(state, "ctrl-u", *"x.txt", "enter")
    assert "end its name in" in state.message
    (tmp_path / "link.folded").symlink_to("elsewhere")
    after(state, "ctrl-u", *"link.folded", "enter", "enter")
    assert not (tmp_path / "elsewhere").exists(), "only y confirms"


@pytest.fixture(scope="module")
def wcswidth():
    """The C library's width function, which terminals and curses use."""
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    yield lambda text: ctypes.CDLL(None).wcswidth(text, len(text))
    locale.setlocale(locale.LC_CTYPE, before)


KEYS = sorted({key for binding in BINDINGS for key in binding.actions} - {"s", "S"} | {"y", "漢"})


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(KEYS), max_size=12),
    st.integers(1, 130),
    st.integers(1, 30),
    st.sampled_from(["utf-8", "ascii"]),
)
def test_any_keys_on_any_screen_give_only_text(wcswidth, keys, width, height, encoding):
    state = state_of(
        interval({name: {" ".join(UNUSUAL_NAMES): 5, name: 9} for name in UNUSUAL_NAMES})
    )
    state.target, state.command_output = UNUSUAL_NAMES[0], lambda: UNUSUAL_NAMES
    for key in ["", *keys]:
        press(state, key)
        lines = screen_lines(state, width, height, encoding)
        assert len(lines) == height
        for line in lines:
            assert line.isprintable()
            assert width_of(line.encode(encoding).decode(encoding)) == wcswidth(line)


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_rows_fill_the_width_exactly(wcswidth, width):
    state = state_of(interval({"web": dict.fromkeys(UNUSUAL_NAMES, 1)}))
    rows = [line for line in screen_lines(state, width) if line.startswith(" 20.0%")]
    assert len(rows) == len(UNUSUAL_NAMES)
    assert {wcswidth(row[: len(row) - 2 * (width < 60)]) for row in rows} == {width}


def bytes_held_by(root):
    found, waiting = {}, [root]
    while waiting:
        each = waiting.pop()
        if id(each) not in found and not isinstance(each, type):
            found[id(each)] = each
            waiting += gc.get_referents(each)
    return sum(map(sys.getsizeof, found.values()))


def test_memory_is_bounded_and_no_weight_is_lost():
    """Every interval brings new processes, files, functions and stacks."""
    limits = HistoryLimits(functions=200, processes=20, entries=400, stack_words=6000)
    rng, history, sizes = random.Random(1), History(2, limits), []
    for number in range(120):
        noise = {f"main {'deep ' * 20}f{rng.random()}": 1 for _ in range(8)}
        history.add(interval({"web": WEB, f"brief{rng.random()}": noise}))
        if number % 3 == 0:
            sizes.append(bytes_held_by(history))
    assert max(sizes[-13:]) < 1.25 * max(sizes[:13]), sizes

    whole, profile = history.totals(is_cumulative=True), history.profile(Scope())
    weights = [sample.values[0] for sample in profile.samples]
    by_process = [each.weight for each in whole.processes.values()]
    assert sum(weights) == sum(by_process) == whole.overall.own.total() == 120 * 808 * MS
    assert whole.overall.total["deep"] == 120 * 8 * MS
    assert history.calls("parse", Scope())[0] == Counter(serve=120 * 500 * MS, log=120 * 200 * MS)
    assert 0 < history.trimmed_weight <= 120 * 8 * MS


def test_earlier_intervals_are_renamed_when_a_name_becomes_ambiguous():
    binary = Mapping("/bin/app", 0, 1 << 20, 0, "")
    main, f_int, f_long = (
        Location(Function(name, symbol), binary, 1)
        for name, symbol in (("main", "main"), ("f", "_Z1fi"), ("f", "_Z1fl"))
    )
    history = History(5)
    for weights in ({f_int: 1}, {f_int: 1, f_long: 10}, {f_int: 1}):
        samples = [Sample([leaf, main], (weight,), ()) for leaf, weight in weights.items()]
        profile = history.named(Profile((CPU,), 0, CPU, MS, 1, MS, [binary], samples))
        history.add(Interval(profile, totals_of(profile, CaptureCounts(), {})))
    for is_cumulative in (False, True):
        assert history.totals(is_cumulative).overall.own == {"f(int)": 3, "f(long)": 10}
        assert history.calls("f(int)", Scope(is_cumulative))[0] == {"main": 3}
