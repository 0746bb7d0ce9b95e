"""Checks the profiles of programs/php/chains.php, on the host and from guests."""

from collections import Counter

from support.tools import PROGRAMS

SCRIPT = PROGRAMS / "php" / "chains.php"
MAIN, SPIN = str(SCRIPT), "Shop\\spin"


def php_frames(recorded, stack):
    """Root first, with internal functions."""
    locations = reversed(stack.locations)
    pairs = zip(stack.user, locations, strict=False)
    return [name for name, location in pairs if recorded.file_of(location) == "[php]"]


def assert_php_chain(recorded, *chain, at_least=30):
    """Of the samples that are in the chain's last function, and in its case."""
    found, case = Counter(), next(name for name in chain if name.startswith("Shop"))
    for stack in recorded.through(case):
        frames = php_frames(recorded, stack)
        if frames[-1] == chain[-1]:
            found[stack.labels["unwind"], *frames] += stack.samples
    assert found["complete", *chain] >= max(at_least, 0.99 * found.total()), found


def own(*names):
    return [f"Shop\\{name}" for name in names]


def line_with(text):
    [number] = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number
