"""How many of a runtime's frames have names."""

from collections import Counter
from pathlib import Path

import ebpfprof

UNNAMED = {"[python]": ("[unknown]",), "[java]": ("[unknown Java method]", "Interpreter")}


def named_shares(profile: Path) -> dict[str, float]:
    """By the keys of `UNNAMED`, for those that the profile has."""
    frames, named = Counter[str](), Counter[str]()
    for stack in ebpfprof.load(profile).stacks():
        for frame in stack.frames:
            if frame.binary in UNNAMED:
                frames[frame.binary] += stack.weight
                named[frame.binary] += stack.weight * (frame.function not in UNNAMED[frame.binary])
    return {runtime: named[runtime] / weight for runtime, weight in frames.items()}
