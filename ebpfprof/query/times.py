"""Parses and formats the time ranges of queries. Times are nanoseconds since 1970."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from datetime import datetime, time, timedelta
from functools import partial

from ebpfprof.errors import UsageError
from ebpfprof.session import values

TimeRange = tuple[int, int]
Start = Callable[[int | None], int]  # gives a range's start, from its end

_LATEST_NS = (1 << 63) - 1
_SECOND_NS = 10**9
_AMOUNT = r"([0-9]{1,7}(?:\.[0-9]+)?|\.[0-9]+) ?([a-z]+)"
_DAY_S = 86400
_SECONDS = {
    word + ending: seconds
    for words, seconds in (
        ("sec second", 1),
        ("min minute", 60),
        ("hr hour", 3600),
        ("day", _DAY_S),
        ("week", 7 * _DAY_S),
    )
    for word in words.split()
    for ending in ("", "s")
} | {"d": _DAY_S, "w": 7 * _DAY_S}


def parse_time(text: str, now_ns: int, latest_ns: int | None = None) -> int:
    """A time of day without a date is the last one before `latest_ns`, or else before now."""
    words = " ".join(text.lower().split())
    try:
        if (seconds := _seconds_ago(words)) is not None:
            nanoseconds = now_ns - round(seconds * _SECOND_NS)
        else:
            nanoseconds = round(_date_and_time(words, latest_ns or now_ns).timestamp() * 1e6) * 1000
    except (ArgumentTypeError, ValueError, OverflowError, OSError):
        examples = "2026-03-01T22:00 (local) or 2026-03-01T22:00Z"
        raise values.invalid(text, f"a time ago, such as 30m, 2h or 7d, or {examples}") from None
    return _clamped(nanoseconds)


def parse_start(text: str, now_ns: int) -> Start:
    """The start depends on the end, so that 22:00 to 06:00 is always one night."""
    parse_time(text, now_ns)
    return partial(parse_time, text, now_ns)


def main_range(since: Start | None, until_ns: int | None, now_ns: int) -> TimeRange:
    """The default is the hour that ends at `until_ns`, or else now."""
    until_ns = now_ns if until_ns is None else until_ns
    since_ns = since(until_ns) if since else _clamped(until_ns - 3600 * _SECOND_NS)
    return _checked(since_ns, until_ns, "--")


def base_range(since: Start | None, until_ns: int | None, main: TimeRange) -> TimeRange:
    """A missing end makes the base as long as `main`. Without either end, it is `main`."""
    length_ns = main[1] - main[0]
    if until_ns is None:
        since_ns = since(None) if since else main[0]
        until_ns = _clamped(since_ns + length_ns)
    else:
        since_ns = since(until_ns) if since else _clamped(until_ns - length_ns)
    return _checked(since_ns, until_ns, "--diff-")


def range_text(since_ns: int, until_ns: int, is_exact: bool = False) -> str:
    """--since and --until accept both ends. `is_exact` adds any milliseconds."""
    return f"from {_time_text(since_ns, is_exact)} to {_time_text(until_ns, is_exact)}"


def _checked(since_ns: int, until_ns: int, prefix: str) -> TimeRange:
    if since_ns >= until_ns:
        raise UsageError(
            f"the range {range_text(since_ns, until_ns)} is empty: "
            f"{prefix}since must be earlier than {prefix}until"
        )
    return since_ns, until_ns


def _clamped(nanoseconds: int) -> int:
    return min(max(nanoseconds, 0), _LATEST_NS)


def _time_text(nanoseconds: int, is_exact: bool) -> str:
    seconds, milliseconds = divmod(_clamped(nanoseconds) // 10**6, 1000)
    local = datetime.fromtimestamp(seconds).astimezone().replace(microsecond=1000 * milliseconds)
    return local.isoformat(timespec="milliseconds" if is_exact and milliseconds else "seconds")


def _seconds_ago(words: str) -> float | None:
    amounts = words.removeprefix("-").removesuffix(" ago")
    if words == "now":
        return 0
    if re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", amounts):  # eight digits are a date
        return float(amounts)
    if not re.fullmatch(f"({_AMOUNT} ?)+", amounts):
        return None
    return sum(
        float(number) * (_SECONDS.get(unit) or values.duration(f"1{unit}"))
        for number, unit in re.findall(_AMOUNT, amounts)
    )


def _date_and_time(words: str, latest_ns: int) -> datetime:
    text = re.sub(" ?UTC$", "Z", words.upper())
    if re.fullmatch("[0-9]{9,}", text):  # Python would find a date and an hour in a Unix time
        raise ValueError(text)
    if not re.match("[0-9]{1,2}:", text):
        return datetime.fromisoformat(text)
    time_of_day = time.fromisoformat(text if text[2:3] == ":" else f"0{text}")
    latest = datetime.fromtimestamp(latest_ns / _SECOND_NS, time_of_day.tzinfo)
    that_day = datetime.combine(latest, time_of_day)
    return that_day if that_day <= latest else that_day - timedelta(days=1)
