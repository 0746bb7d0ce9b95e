"""The names that compilers give to their own versions of a function."""

import re

_CHANGED = "constprop|isra|part|clone|specialized|argprom|argelim"
_RENAMED = "lto_priv|llvm|__uniq"
_CLONE = re.compile(
    rf"(.+?)(?:\.(?:{_CHANGED}|{_RENAMED})\.\d+|\.argprom|\.argelim|\.specialized)+"
)
_CHANGE = re.compile(rf"\.({_CHANGED})\b")


def original(name: str) -> str:
    match = _CLONE.fullmatch(name) if "." in name else None
    return match[1] if match else name


def changes(name: str) -> set[str]:
    """What was done to it that may have changed its arguments, such as `isra`."""
    return set(_CHANGE.findall(name[len(original(name)) :]))
