"""Each guest's own python3 and xz, which are stripped and optimized, and Go on arm64."""

from collections import Counter

import pytest
from guests.boot import labelled
from guests.machines import each_guest_with

from support.golang import CHAINS, assert_chain

LIBC_START = "__libc_start_main"


def complete_share(recorded):
    outcomes = Counter()
    for stack in recorded.stacks:
        outcomes[stack.labels["unwind"]] += stack.samples
    return outcomes["complete"] / (outcomes.total() - outcomes["kernel-only"])


def has_all_native_frames(stack):
    """Python's frames may be missing in the first moments of a slow guest's interpreter."""
    outcome = stack.labels["unwind"]
    return outcome == "complete" or (outcome == "runtime-late" and stack.user[2:3] == (LIBC_START,))


@each_guest_with("raw")
@pytest.mark.parametrize(
    ("program", "function"), [("python3", "PyEval_EvalCode"), ("xz", "lzma_code")]
)
def test_stacks_are_complete(boot, guest, program, function):
    whole = boot(guest).replayed("raw")
    assert complete_share(whole) == pytest.approx(whole.stats["complete_share"])

    recorded = labelled(whole, "comm", program)
    stacks = [stack for stack in recorded.stacks if stack.labels["unwind"] != "kernel-only"]
    share = sum(s.samples for s in stacks if has_all_native_frames(s)) / sum(
        s.samples for s in stacks
    )
    assert share >= (0.95 if guest == "arm" else 0.99), whole.stats["ended_in"]
    assert recorded.samples(function) > 200
    complete = [s for s in recorded.through(function) if s.labels["unwind"] == "complete"]
    assert {stack.user[1] for stack in complete} <= {LIBC_START}
    assert complete


@each_guest_with("raw")
def test_python_frames_lie_among_the_native_ones(boot, guest):
    recorded = labelled(boot(guest).replayed("raw"), "comm", "python3")
    chains = Counter()
    for stack in recorded.through("deflate"):
        names = ("PyEval_EvalCode", "deflate")
        frames = [f for f in recorded.source(stack) if f.file.endswith(".py") or f.name in names]
        if stack.labels["unwind"] == "complete":
            chains[tuple(frame.name for frame in frames)] += stack.samples
    python = ("<module>", "squeezed", "squeeze")
    assert chains["PyEval_EvalCode", *python, "deflate"] >= max(10, 0.99 * chains.total()), chains


@each_guest_with("go")
@pytest.mark.parametrize("case", CHAINS)
def test_go_chain(boot, guest, case):
    recorded = labelled(boot(guest).replayed("go"), "comm", f"go-{case}")
    # Under emulation, starting up and taking signals account for many samples.
    assert_chain(recorded, case, at_least=5, strays=8)
