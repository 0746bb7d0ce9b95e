"""Moments as people type and read them, in nanoseconds since 1970."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from datetime import datetime, time, timedelta
from functools import partial

from ebpfprof.session import values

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


def moment(text: str, now_ns: int, latest_ns: int | None = None) -> int:
    """A time of day alone is the last up to `latest_ns`, or else up to now."""
    words = " ".join(text.lower().split())
    try:
        if (seconds := _seconds_ago(words)) is not None:
            nanoseconds = now_ns - round(seconds * _SECOND_NS)
        else:
            nanoseconds = round(_date_and_time(words, latest_ns or now_ns).timestamp() * 1e6) * 1000
    except (ArgumentTypeError, ValueError, OverflowError, OSError):
        raise ArgumentTypeError(
            f"{text!r} is no time: give one ago, such as 30m, 2h or 7d, or one such as "
            "2026-03-01T22:00 (local) or 2026-03-01T22:00Z"
        ) from None
    return clamped(nanoseconds)


def start(text: str, now_ns: int) -> Callable[[int | None], int]:
    """Of a range whose end is yet to be told: 22:00 to 06:00 is a night, whenever it is asked."""
    moment(text, now_ns)
    return partial(moment, text, now_ns)


def clamped(nanoseconds: int) -> int:
    return min(max(nanoseconds, 0), _LATEST_NS)


def range_text(since_ns: int, until_ns: int) -> str:
    """Either end can be given back to --since or --until."""
    return f"from {_text(since_ns)} to {_text(until_ns)}"


def exact_range_text(since_ns: int, until_ns: int) -> str:
    """With milliseconds, where an end is no whole second."""
    return f"from {_text(since_ns, is_exact=True)} to {_text(until_ns, is_exact=True)}"


def _text(nanoseconds: int, is_exact: bool = False) -> str:
    seconds, milliseconds = divmod(clamped(nanoseconds) // 10**6, 1000)
    moment = datetime.fromtimestamp(seconds).astimezone().replace(microsecond=1000 * milliseconds)
    return moment.isoformat(timespec="milliseconds" if is_exact and milliseconds else "seconds")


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
