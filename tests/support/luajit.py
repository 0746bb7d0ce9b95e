"""Checks the profiles of programs/lua/chains.lua, on the host and from guests."""

from collections import Counter

from support.tools import PROGRAMS

SCRIPT = PROGRAMS / "lua" / "chains.lua"


def line_with(text):
    [number] = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number


def frame(called_as, definition=None):
    return f"{called_as} ({SCRIPT.name}:{line_with(definition or f'function {called_as}(')})"


def case(name):
    return frame("case", f"function cases.{name}(")


MAIN, SPIN = f"main chunk ({SCRIPT.name})", (frame("spin"), "native_spin")


def own_frames(recorded, stack):
    """Root first. Compiled code calls C directly, and the interpreter through `cdata:__call`."""
    pairs = zip(stack.user, reversed(stack.locations), strict=False)
    return [
        name
        for name, location in pairs
        if name != "cdata:__call"
        and (recorded.file_of(location) == "[lua]" or name.startswith("native_"))
    ]


def chains(recorded, through, leaf):
    counts = Counter()
    for stack in recorded.through(through):
        frames = own_frames(recorded, stack)
        if frames[-1] == leaf:
            counts[stack.labels["unwind"], *frames] += stack.samples
    return counts


def assert_lua_chain(recorded, *chain, at_least=30):
    found = chains(recorded, chain[0], chain[-1])
    assert found["complete", MAIN, *chain] >= max(at_least, 0.99 * found.total()), found
