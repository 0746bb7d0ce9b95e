"""From the runtime's `instance void [Assembly] Space.Box`1[System.Int32]::Add(!0)[Tier]`
to ``Space.Box`1.Add``.
"""

import re

_STUB = re.compile(r"stub(?:<\d+>)? (?:\w*<(\w+)>|(\S+))")
_OWNER = re.compile(r"\[[^\[\]]*\] ((?:(?!\] ).)*?)::(.*)")
_SIGNATURE = re.compile(r"\((?!.*\)[^()]*>\.)")  # an interface's name may hold a tuple


def plain_name(name: str) -> str:
    if match := _OWNER.search(name):
        owner = match[1].partition("[")[0]
        method = _SIGNATURE.split(match[2], maxsplit=1)[0]
        return method if owner == "dynamicClass" else f"{owner}.{method}"
    if match := _STUB.match(name):
        return f"[stub {match[1] or match[2]}]"
    return name


def parameter_list(name: str) -> str:
    """Without the tier, so that it is the same for all code of one method."""
    match = _OWNER.search(name)
    start = _SIGNATURE.search(match[2]) if match else None
    return start.string[start.start() : start.string.rfind(")") + 1] if start else ""
