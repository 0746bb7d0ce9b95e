"""Where the time of inlined Java goes, and what generated classes are called."""

import re

import pytest

from support.java import AS_NAMED, NEWEST, VERSIONS, home, java, record, share, start
from support.profiler import EBPFPROF
from support.runtimes import matrix
from support.tools import run

pytestmark = pytest.mark.live

C2 = ["-Xbatch", "-XX:-TieredCompilation", *AS_NAMED]
EVERY_PC = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"]
BATCH = "demo.Billing.apartBatch"

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))


def billing(profiler, classes, version, *flags, arguments=()):
    command = java(home(version), classes, *C2, *flags, "demo.Billing", *arguments)
    return start(profiler, command)[0]


def below_batch(recorded, stack):
    names = [frame.name for frame in recorded.source(stack)]
    return names[names.index(BATCH) + 1 :]


def assert_all_in_mix(recorded):
    chain = [f"demo.Billing.{name}" for name in ("bill", "price", "mix")]
    assert share(recorded.through(BATCH), lambda s: below_batch(recorded, s) == chain) > 0.8


@each_version
def test_time_between_safepoints_goes_to_the_shared_frames(profiler, classes, version):
    recorded = record(profiler, billing(profiler, classes, version).pid, 200)

    def is_true_and_marked(stack):
        *callers, leaf = [BATCH, *below_batch(recorded, stack)]
        is_true = callers in ([BATCH], [BATCH, "demo.Billing.bill"])
        return is_true and leaf == f"{callers[-1]} [or code inlined in it]"

    assert share(recorded.through(BATCH), is_true_and_marked) > 0.9, recorded.chains()
    assert recorded.stderr.count("-XX:+DebugNonSafepoints") == 1


@pytest.mark.parametrize("version", matrix(*VERSIONS[1:], default=[NEWEST]))
def test_an_inlined_loop_that_polls_keeps_its_time(profiler, classes, version):
    # Counted loops never poll in JDK 8, nor under the serial collector, a small machine's default.
    command = java(home(version), classes, *C2, "-XX:+UseG1GC", "demo.Checksums")
    recorded = record(profiler, start(profiler, command)[0].pid, 200)
    chain = ["demo.Checksums.apartBatch", "demo.Checksums.digest"]

    def is_in_digest(stack):
        return [frame.name for frame in recorded.source(stack)][-2:] == chain

    assert share(recorded.through(chain[0]), is_in_digest) > 0.8, recorded.chains()


@each_version
def test_debug_non_safepoints_gives_every_inlined_method(
    profiler, classes, stored_by_agent, version
):
    """The agent and top, which leave out native inlined frames by default, keep Java's."""
    target = billing(profiler, classes, version, *EVERY_PC)
    assert_all_in_mix(record(profiler, target.pid, 200))
    assert_all_in_mix(stored_by_agent(target.pid, windows=2, frequency=199))
    assert "demo.Billing.mix" in run(EBPFPROF, "top", "--pid", target.pid, "-d", "1s")


def test_generated_classes_have_the_same_names_in_every_run(profiler, classes):
    chains = []
    for arguments in ([], ["shifted"]):
        flags = ["-Dsun.reflect.noInflation=true"]
        target = billing(profiler, classes, 17, *flags, arguments=arguments)
        recorded = record(profiler, target.pid, 50)
        target.kill()
        stack = max(recorded.through(BATCH), key=lambda stack: stack.samples)
        chains.append([name for name in stack.user if re.search(r"\$[$P]|Generated", name)])
    expected = [
        "jdk.proxy.$Proxy.run",
        "demo.Billing$$Lambda.invoke",
        "jdk.internal.reflect.GeneratedMethodAccessor.invoke",
    ]
    assert chains == [expected, expected]
