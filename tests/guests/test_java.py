"""Debian's JDK 17 on arm64: captured in the guest, and replayed on the host."""

import pytest
from guests.boot import Boot, labelled

from support.garbage import assert_survives_garbage
from support.java import (
    assert_exact,
    assert_lines_are_the_jvms,
    assert_workout_is_whole,
    is_complete,
    share,
)

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """JVMs start slowly under emulation, so this job has a boot of its own."""
    return Boot("arm64", ["java"], tmp_path_factory.mktemp("java") / "share", timeout=1500)


def process(guest, name):
    return labelled(guest.replayed("java"), "pid", int(guest.read(f"{name}.pid")))


@pytest.mark.parametrize("tier", ["interpreter", "c1", "c2"])
@pytest.mark.timeout(1800)
def test_the_chain_and_its_lines_match_the_jvms_stack_trace(guest, tier):
    recorded = process(guest, tier)
    stacks = recorded.ending_in("burn")
    assert_exact(recorded, stacks, at_least=50)
    assert_lines_are_the_jvms(recorded, stacks, guest.read(f"{tier}.lines").splitlines()[:-1])
    inlined = share(stacks, lambda stack: "demo.Chain.inner" not in stack.user)
    assert inlined == (tier != "interpreter")


def test_a_deoptimised_frame_keeps_what_was_inlined_in_it(guest):
    recorded = process(guest, "deoptimised")
    chain = tuple(
        f"demo.Churn{n}" for n in (".main", ".assuming", "$Only.inlined", ".apartOverturn")
    )
    assert_exact(recorded, recorded.ending_in(chain[-1]), chain, at_least=50)


def test_an_inlined_loop_that_polls_keeps_its_time(guest):
    recorded = process(guest, "loop")
    stacks = recorded.through("demo.Checksums.apartBatch")
    assert share(stacks, lambda s: recorded.source(s)[-1].name == "demo.Checksums.digest") > 0.8


def test_samples_in_stubs_adapters_and_prologues(guest):
    recorded = labelled(process(guest, "workout"), "thread", "java")
    assert recorded.samples() >= 500
    assert_workout_is_whole(recorded, recorded.stacks)


def test_garbage_in_the_jvms_memory(guest):
    assert_survives_garbage(guest.share / "java.capture", range(8), 3000, [guest.share], 400)


def test_threads_that_were_already_blocked(guest):
    recorded = guest.replayed("blocked")
    assert_exact(recorded, recorded.through("Java_demo_Chain_spin"), at_least=1)
    waiting = labelled(recorded, "thread", "Finalizer").stacks
    assert {(is_complete(s), "java.lang.Object.wait" in s.user) for s in waiting} == {(True, True)}
