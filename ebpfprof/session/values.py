"""Parses option values, such as durations and sizes, for the command line, the agent and the API.

Every function raises `ArgumentTypeError`, the only error whose message argparse shows.
"""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from typing import TypeVar

from ebpfprof.capture.bpf.pid_filter import PID_LIMIT
from ebpfprof.capture.options import (
    MAX_FREQUENCY,
    MAX_RING_SIZE,
    MAX_SAMPLE_BYTES,
    MAX_STACK_LIMIT,
    MIN_RING_SIZE,
    MIN_STACK_LIMIT,
)
from ebpfprof.unwind.outcome import METHODS

_T = TypeVar("_T")

_QUANTITY = re.compile(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) ?([a-z]*)")
_SECONDS = {
    "": 1,
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_MIN_SIZE = 1 << 20
_HERTZ = {"": 1, "hz": 1, "k": 1000, "khz": 1000}
_BYTES = {"": 1, "b": 1} | {
    letter + ending: 1 << shift
    for letter, shift in (("k", 10), ("m", 20), ("g", 30), ("t", 40))
    for ending in ("", "b", "ib")
}


def invalid(text: str, expected: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"invalid value {text!r}: expected {expected}")


def _quantity(text: str, units: Mapping[str, float]) -> float:
    """Parses a number with a unit. Returns 0 if it is invalid."""
    match = _QUANTITY.fullmatch(text.strip().lower().replace("\u00b5", "u"))
    return float(match[1]) * units.get(match[2], 0) if match else 0


def duration(text: str) -> float:
    """In seconds."""
    if not (seconds := _quantity(text, _SECONDS)):
        raise invalid(text, "a duration such as 5, 1.5s, 200ms, 2m or 1h")
    return seconds


def least_duration(text: str) -> float:
    """A lower limit, which unlike other durations may be 0."""
    return 0 if re.fullmatch(r"0+ ?[a-z]{0,3}", text.strip()) else duration(text)


def frequency(text: str) -> int:
    hertz = _quantity(text, _HERTZ)
    if not 1 <= hertz <= MAX_FREQUENCY or hertz % 1:
        raise invalid(text, f"a whole number from 1 to {MAX_FREQUENCY}")
    return int(hertz)


def stack_limit(text: str) -> int:
    size = int(_quantity(text, _BYTES))
    if not MIN_STACK_LIMIT <= size <= MAX_STACK_LIMIT:
        raise invalid(text, f"a size from {MIN_STACK_LIMIT >> 10}K to {MAX_STACK_LIMIT >> 20}M")
    return size + -size % MIN_STACK_LIMIT


def ring_size(text: str) -> int:
    size = int(_quantity(text, _BYTES))
    if not MIN_RING_SIZE <= size <= MAX_RING_SIZE:
        raise invalid(text, f"a size from {MIN_RING_SIZE >> 10}K to {MAX_RING_SIZE >> 30}G")
    return size


def sample_bytes(text: str) -> int:
    size = 1 if text.strip() in ("0", "all") else int(_quantity(text, _BYTES))
    if not 1 <= size <= MAX_SAMPLE_BYTES:
        raise invalid(
            text, f"a size such as 64K, up to {MAX_SAMPLE_BYTES >> 30}G, or 1 for every allocation"
        )
    return size


def size(text: str) -> int:
    """A limit on disk space or memory."""
    if (number := int(_quantity(text, _BYTES))) < _MIN_SIZE:
        raise invalid(text, "a size of 1M or more, such as 500M or 2G")
    return number


def depth(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,8}", text.strip()):
        raise invalid(text, "a whole number from 1")
    return int(text)


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,12}", text):
        raise invalid(text, "a whole number")
    return int(text)


def pids(text: str) -> list[int]:
    """Also accepts the output of pgrep and pidof."""
    words = text.replace(",", " ").split()
    if not words or not all(
        re.fullmatch("[0-9]{1,7}", word) and 0 < int(word) < PID_LIMIT for word in words
    ):
        raise invalid(text, "pids such as 1234 or 1234,5678")
    return [int(word) for word in words]


def pid(text: str) -> int:
    first, *others = pids(text)
    if others:
        raise invalid(text, "one pid")
    return first


def cgroup(text: str) -> str:
    if not text.strip():  # systemctl prints this for an unknown unit; it must not mean the root
        raise ArgumentTypeError("the path is empty: give one such as /system.slice/cron.service")
    return text.strip()


def methods(text: str) -> frozenset[str]:
    words = text.lower().replace(",", " ").split()
    off = {word.removeprefix("no-") for word in words if word.startswith("no-")}
    on = {word for word in words if not word.startswith("no-")}
    on = set(METHODS) | on - {"all"} if "all" in on or not on else on
    if not words or not on - off or not on | off <= set(METHODS):
        raise invalid(text, f"one or more of {','.join(METHODS)}")
    return frozenset(on - off)


def folder(text: str) -> str:
    if not os.path.isdir(text):
        raise ArgumentTypeError(f"{text} is not a folder: check the path")
    return text


def checked_by(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Adapts a parser that raises ValueError."""

    def checked(text: str) -> _T:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return checked
