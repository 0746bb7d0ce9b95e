"""Known call chains are unwound exactly, on every CPU and kernel."""

from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile
from guests.cases import (
    BUILDS,
    ENOUGH_SAMPLES,
    assert_chain,
    expected_chain,
    found_chain,
    samples_in,
)
from guests.jobs import REPLAYED_GUEST
from guests.machines import marks_of

RUNS = [
    (guest, name, build)
    for guest, recordings in BUILDS.items()
    for name, builds in recordings.items()
    for build in builds
]


def each_case(is_wanted):
    return pytest.mark.parametrize(
        ("guest", "name", "build", "case"),
        [
            pytest.param(
                guest,
                name,
                build,
                case,
                id=f"{guest}:{name}:{build.name}:{case}",
                marks=marks_of(guest, name),
            )
            for guest, name, build in RUNS
            for case in build.cases
            if is_wanted(case)
        ],
    )


@each_case(lambda case: case not in ("system-call", "vdso"))
def test_chain(boot, guest, name, build, case):
    assert_chain(boot(guest).case(name, build, case), expected_chain(build, case))


@each_case(lambda case: case == "chain")
def test_pc_lies_in_the_spinning_function(boot, guest, name, build, case):
    with open(boot(guest).share / "opt" / build.name, "rb") as file:
        elf = ELFFile(file)
        [symbol] = elf.get_section_by_name(".symtab").get_symbol_by_name("leaf")
        thumb_bit = int(build.cpu == "arm")
        [start] = elf.address_offsets(symbol["st_value"] & ~thumb_bit)

    recorded = boot(guest).case(name, build, case)
    stacks = [stack for stack in recorded.stacks if stack.user[-1:] == ("leaf",)]
    assert samples_in(stacks) >= ENOUGH_SAMPLES
    for stack in stacks:
        leaf = stack.locations[len(stack.kernel)]
        mapping = recorded.mapping_of(leaf)
        offset = leaf.address - mapping.memory_start + mapping.file_offset
        assert 0 <= offset - start < symbol["st_size"]
        assert not offset & thumb_bit


@each_case(lambda case: case == "system-call")
def test_kernel_frames_are_above_a_system_call(boot, guest, name, build, case):
    recorded, chain = boot(guest).case(name, build, case), expected_chain(build, case)
    stacks = [stack for stack in recorded.stacks if "vfs_read" in stack.kernel]
    found = {(found_chain(stack), stack.labels["unwind"]) for stack in stacks}
    assert found == {(chain, "complete")}, [stack.kernel for stack in recorded.stacks]
    assert samples_in(stacks) >= ENOUGH_SAMPLES
    # A kernel that unwinds by frame pointers skips the caller of a function in its prologue.
    in_callees = [stack.kernel for stack in stacks if "vfs_read" in stack.kernel[:-1]]
    assert {"ksys_read" in kernel[: kernel.index("vfs_read")] for kernel in in_callees} == {True}


@each_case(lambda case: case == "vdso")
def test_vdso(boot, guest, name, build, case):
    recorded, chain = boot(guest).case(name, build, case), expected_chain(build, case)
    stacks = [s for s in recorded.stacks if "[vdso]" in map(recorded.file_of, s.locations)]
    # The signal that ends the case returns to the vDSO, and i386 makes system calls through it.
    stacks = [stack for stack in stacks if "leave" not in stack.user]
    stacks = [s for s in stacks if s.user[-1] != "__kernel_vsyscall" or "reads_clock" in s.user]
    found = {(found_chain(stack)[: len(chain)], stack.labels["unwind"]) for stack in stacks}
    assert found == {(chain, "complete")}, recorded.chains().most_common(5)
    assert samples_in(stacks) >= ENOUGH_SAMPLES


def contents(recorded):
    return Counter(
        (
            stack.user + stack.kernel,
            tuple((recorded.file_of(at), at.address) for at in stack.locations),
            (stack.samples, stack.weight),
            frozenset(stack.labels.items()),
        )
        for stack in recorded.stacks
    )


def test_a_capture_gives_the_same_profile_on_another_cpu(boot):
    live = boot(REPLAYED_GUEST).recording("libbpf")
    assert live.samples() > 500
    assert contents(boot(REPLAYED_GUEST).replayed("libbpf")) == contents(live)
