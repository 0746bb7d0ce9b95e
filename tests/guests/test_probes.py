"""Tracing and heap profiles on each real kernel, and the refusals where they would do harm."""

from guests.machines import each_guest_with

from support.tracer import tracks_of

TOTAL = "432\n"


def recording(booted, name):
    recorded = booted.recording(name)
    assert booted.read(f"{name}.out") == TOTAL
    return recorded


def refusal(booted, name):
    assert (booted.read(f"{name}.status"), booted.read(f"{name}.out")) == ("1\n", "")
    [line] = booted.read(f"{name}.err").splitlines()
    return line


@each_guest_with("trace")
def test_trace(boot, guest):
    traced, log = recording(boot(guest), "trace"), boot(guest).read("trace.log")
    last = "" if guest == "arm" else " t_maybe_thumb"
    one = f"t_outer(t_leaf t_tail(t_last) t_by_pointer(t_last) t_jumps{last})"
    assert [track.nesting for track in tracks_of(log)] == [" ".join([one] * 3)]
    assert 't_leaf(-2, "text", 3, 4, 5) = 126;' in log
    assert "} = 5 /* t_tail, tail call */" in log
    # On arm, longjmp is Thumb code and has no probe.
    assert f"t_jumps(); /* {'unseen' if guest == 'arm' else 'unwound'} */" in log
    assert traced.stats["complete_share"] == 1
    assert {stack.user[-3:] for stack in traced.through("t_leaf")} == {
        ("main", "t_outer", "t_leaf")
    }
    assert traced.stats["multi_uprobes"] == (guest == "riscv64")


@each_guest_with("heap", but=["arm"])
def test_heap(boot, guest):
    recorded = recording(boot(guest), "heap")
    for function, expected in (("keeps", (9, 1260, 6, 1200)), ("frees", (3, 3 << 20, 0, 0))):
        rows = [stack.values.values() for stack in recorded.through(function)]
        assert tuple(map(sum, zip(*rows, strict=True))) == expected


def test_thumb_is_refused(boot):
    assert "t_maybe_thumb has no probe: it is Thumb code" in boot("arm").read("trace.err")
    assert "it is Thumb code" in refusal(boot("arm"), "heap")


def test_32_bit_task_on_arm64_is_refused(boot):
    assert "Linux on arm64 cannot probe 32-bit arm code" in refusal(boot("arm64"), "32-bit")
