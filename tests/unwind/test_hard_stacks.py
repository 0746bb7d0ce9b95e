"""Stacks that profilers often get wrong. Each program's true chain is known by construction."""

import shutil
from collections import Counter

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from support.profiles import MAIN, THREAD
from support.tools import symbols_of

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")

LINKINGS = {
    "pie": (),
    "non-pie": ("-no-pie",),
    "static": ("-static",),
    "static-pie": ("-static-pie",),
    "non-zero-base": ("-no-pie", "-Wl,-Ttext-segment=0x23450000"),
    "pie-non-zero-base": ("-fuse-ld=lld", "-Wl,--image-base=0x340000"),
    "no-eh-frame-hdr": ("-Wl,--no-eh-frame-hdr",),
    "one-segment": ("-Wl,-z,noseparate-code",),
    "gold": ("-fuse-ld=gold",),
    "lld": ("-fuse-ld=lld",),
    "mold": ("-fuse-ld=mold",),
    "bfd-64k": ("-Wl,-z,max-page-size=65536",),
    "lld-64k": ("-fuse-ld=lld", "-Wl,-z,max-page-size=65536"),
    "mold-64k": ("-fuse-ld=mold", "-Wl,-z,max-page-size=65536"),
}


USUAL_LINKINGS = ("pie", "static", "non-zero-base", "no-eh-frame-hdr", "lld", "mold-64k")


@pytest.mark.parametrize(
    "linking",
    [n if n in USUAL_LINKINGS else pytest.param(n, marks=pytest.mark.full) for n in LINKINGS],
)
def test_spinning_leaf(profiler, build, linking):
    program = build("chain.c", *LINKINGS[linking])
    recorded = profiler.record("--", program)
    stacks = recorded.assert_chain(*CHAIN)

    start, size = symbols_of(program)["leaf"]
    with program.open("rb") as file:
        [start_in_file] = ELFFile(file).address_offsets(start)
    for stack in stacks:
        leaf = stack.locations[len(stack.kernel)]
        mapping = recorded.mapping_of(leaf)
        assert 0 <= leaf.address - mapping.memory_start + mapping.file_offset - start_in_file < size
        assert mapping.id == 1


def test_system_call(profiler, build):
    recorded = profiler.record("--", build("frames.c"), "system-call")
    stacks = recorded.assert_chain(*MAIN, "reads_zeros", "read")
    in_read = [stack for stack in stacks if any(name.endswith("sys_read") for name in stack.kernel)]
    assert sum(stack.samples for stack in in_read) > 0.8 * recorded.samples()
    assert all(stack.kernel[0].startswith("entry_SYSCALL") for stack in in_read)


@pytest.mark.parametrize(
    ("case", "chain"),
    [
        ("ends_in_call", ("ends_in_call", "leaf")),
        ("spins_at_entry", ("spins_at_entry",)),
        ("realigned", ("with_alloca", "realigned", "leaf")),
        ("cfa_in_rax", ("needs_rbp", "cfa_in_rax")),
        ("cfa_in_r9", ("needs_rbp", "cfa_in_r9")),
        ("cfa_in_memory", ("needs_rbp", "cfa_in_memory", "leaf")),
        ("return_in_rdi", ("needs_rbp", "return_in_rdi")),
        ("bare_leaf", ("needs_rbp", "calls_bare_leaf", "bare_leaf")),
        ("huge-frame", ("huge_frame", "leaf")),
    ],
)
def test_unusual_frame(profiler, build, case, chain):
    profiler.record("--", build("frames.c"), case).assert_chain(*MAIN, *chain)


def test_vdso(profiler, build):
    recorded = profiler.record("--", build("frames.c"), "vdso")
    stacks = [s for s in recorded.stacks if "[vdso]" in map(recorded.file_of, s.locations)]
    expected = (*MAIN, "reads_clock", "clock_gettime", "clock_gettime")  # libc's, the vDSO's
    assert {stack.user[: len(expected)] for stack in stacks} == {expected}
    assert sum(stack.samples for stack in stacks) > 0.5 * recorded.samples()


def test_vfork(profiler, build):
    recorded = profiler.record("--", build("frames.c"), "vfork")
    recorded.assert_chain(*MAIN, "vforks", "vfork")


@pytest.mark.parametrize(
    ("case", "chain"),
    [
        ("plain", ("interrupted", "__restore_rt")),
        ("first-instruction", ("traps_at_entry", "__restore_rt")),
        (
            "nested",
            ("interrupted", "__restore_rt", "first_handler", "traps_at_entry", "__restore_rt"),
        ),
        ("sigaltstack", ("on_alternate_stack", "interrupted", "__restore_rt")),
        ("bare_restorer", ("interrupted", "bare_restorer")),
        ("odd_restorer", ("interrupted", "odd_restorer")),
    ],
)
def test_signal_handler(profiler, build, case, chain):
    profiler.record("--", build("signals.c"), case).assert_chain(*MAIN, *chain, "handler", "leaf")


@pytest.mark.parametrize(
    "flags",
    [
        ("-fuse-ld=bfd",),
        pytest.param(("-fuse-ld=bfd", "-Wl,-z,ibtplt"), marks=pytest.mark.full),
        ("-fuse-ld=bfd", "-Wl,--no-ld-generated-unwind-info"),
        pytest.param(("-fuse-ld=lld",), marks=pytest.mark.full),
        ("-fuse-ld=mold",),
    ],
    ids=" ".join,
)
def test_every_instruction_of_a_lazy_call(profiler, build, flags):
    recorded = profiler.record("-F", "4999", "--", build("stepper.c", "-Wl,-z,lazy", *flags))
    # While it enters a handler, the kernel has briefly set the PC but not yet SP.
    stacks = [stack for stack in recorded.ending_in("dwell") if not stack.kernel]
    assert {stack.labels["unwind"] for stack in stacks} == {"complete"}
    assert {stack.user[:5] for stack in stacks} == {(*MAIN, "calls_abs")}

    callees = {stack.user[5:-2] for stack in stacks}
    header = {chain for chain in callees if chain and chain[0].startswith("stepper+0x")}
    resolver = {chain for chain in callees if chain and chain[0].startswith("_dl_runtime_resolve")}
    assert [len(chain) for chain in header] == [1]
    assert {chain[1:2] for chain in resolver} == {(), ("_dl_fixup",)}
    assert {(), ("abs@plt",)} <= callees - header - resolver <= {(), ("abs@plt",), ("abs",)}


def test_dynamic_loader_at_start_up(profiler, build):
    library = build("early.c", "-shared", "-fPIC")
    recorded = profiler.record("--", build("chain.c", "-Wl,--no-as-needed", library), "1")
    recorded.assert_chain("_dl_start_user", "_dl_init", "call_init", "constructor")
    relocation = ("_dl_start", "_dl_sysdep_start", "dl_main", "_dl_relocate_object", "resolve")
    recorded.assert_chain("_start", *relocation)


def test_recursion_1000_deep(profiler, build):
    recorded = profiler.record("-F", "499", "--", build("frames.c"), "recursion", 1000, 400)
    recorded.assert_chain(*MAIN, *["recurse"] * 1000, "leaf")
    assert recorded.stats["stack_bytes"] / recorded.samples() > 300_000


def test_the_inside_of_a_large_frame_is_not_copied(profiler, build):
    """The frame is larger than the limit. Later, small frames take its place."""
    recorded = profiler.record("-F", "499", "--", build("large_frame.c"))
    chains = Counter()
    for stack in recorded.ending_in("leaf"):
        chains[stack.user] += stack.samples
    in_large, in_small = (*MAIN, "large", "leaf"), (*MAIN, *["small"] * 20, "leaf")
    before_it_was_known = ("[incomplete: copy-limit]", "large", "leaf")
    assert set(chains) <= {in_large, in_small, before_it_was_known}
    assert chains[in_large] > 10 * chains[before_it_was_known]
    assert chains[in_small] > 50
    copied_in_full = chains[in_small] + chains[before_it_was_known]
    assert recorded.stats["stack_bytes"] < (copied_in_full + 20) * (520 << 10)


def test_frames_that_replace_a_large_one_are_copied(profiler, build):
    recorded = profiler.record("-F", "499", "--", build("alternating_frames.c"))
    chains = {stack.user for stack in recorded.ending_in("leaf")}
    assert chains == {(*MAIN, "large", "leaf"), (*MAIN, "outer", "inner", "leaf")}


def test_stack_beyond_the_limit(profiler, build):
    command = ("-F", "499", "--", build("frames.c"), "recursion", 1000, 1000)
    recorded = profiler.record(*command)
    [chain] = {stack.user for stack in recorded.ending_in("leaf")}
    assert (chain[0], set(chain[1:-1])) == ("[incomplete: copy-limit]", {"recurse"})
    assert 490 < len(chain) < 515
    assert "raise --stack-limit" in recorded.stderr

    recorded = profiler.record("--stack-limit", "2M", *command)
    recorded.assert_chain(*MAIN, *["recurse"] * 1000, "leaf")


@pytest.mark.parametrize(
    ("case", "reason"), [("unknown-opcode", "unsupported-opcode"), ("cut-operand", "corrupt-table")]
)
def test_a_bad_fde_affects_only_its_own_stacks(profiler, build, case, reason):
    recorded = profiler.record("--", build("frames.c"), case)
    function = case.replace("-", "_")
    recorded.assert_chain(f"[incomplete: {reason}]", function, "brief_leaf", outcome=reason)
    recorded.assert_chain(*MAIN, "leaf")
    assert f"{reason}: " in recorded.stderr
    assert f"most often in {function} (frames)" in recorded.stderr


def test_entry_that_runs_past_the_table(profiler, build, tmp_path):
    program = shutil.copy(build("chain.c"), tmp_path)
    middle, _ = symbols_of(program)["middle"]
    with open(program, "r+b") as file:
        elf = ELFFile(file)
        entries = elf.get_dwarf_info().EH_CFI_entries()
        [fde] = [e for e in entries if isinstance(e, FDE) and e["initial_location"] == middle]
        file.seek(elf.get_section_by_name(".eh_frame")["sh_offset"] + fde.offset)
        file.write((5000).to_bytes(4, "little"))
    recorded = profiler.record("--", program)
    recorded.assert_chain("[incomplete: corrupt-table]", "middle", "leaf", outcome="corrupt-table")


def test_handler_on_a_threads_alternate_stack(profiler, build):
    recorded = profiler.record("--", build("signals.c"), "sigaltstack-in-thread")
    chain = ("on_alternate_stack", "interrupted", "__restore_rt", "handler", "leaf")
    recorded.assert_chain(*THREAD, *chain)


def test_only_the_bytes_in_use_are_copied(profiler, build):
    recorded = profiler.record("--", build("chain.c"))
    assert 128 < recorded.stats["stack_bytes"] / recorded.samples() < 1024
