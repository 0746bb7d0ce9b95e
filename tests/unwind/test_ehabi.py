"""ARM's exception tables, against readelf and against the standard's list of opcodes."""

import re

import pytest

from ebpfprof.arch.arm import LR, PC, SP
from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.exidx import GENERIC, ExidxEntry, exidx
from ebpfprof.unwind import ehabi
from ebpfprof.unwind.outcome import Outcome, UnwindError

from support.tools import CROSS_GCC, run, system_library

pytestmark = pytest.mark.reference


def layout_by_readelf(steps):
    """Executes readelf's description of each opcode."""
    base, offset, popped = SP, 0, {}
    for step in steps:
        if moved := re.fullmatch(r"vsp = vsp ([+-]) (\d+)", step):
            offset += int(moved[1] + moved[2])
        elif moved := re.fullmatch(r"vsp = r(\d+)", step):
            base, offset = int(moved[1]), 0
        elif doubles := re.fullmatch(r"pop \{D(\d+)(?:-D(\d+))?\}", step):
            offset += 8 * (int(doubles[2] or doubles[1]) - int(doubles[1]) + 1)
        elif step != "finish":
            for register in re.fullmatch(r"pop \{(.*)\}", step)[1].split(", "):
                popped[int(register.removeprefix("r"))] = offset
                offset += 4
    return base, offset, {register: at - offset for register, at in popped.items()}


def with_named_routines(path, copy):
    """readelf decodes a generic entry only if it knows the personality routine by name."""
    routines = set(re.findall(r"Personality routine: (0x\w+)", run("readelf", "--unwind", path)))
    symbols = [
        f"--add-symbol=__gxx_personality_v0={address},function,global" for address in routines
    ]
    run("arm-linux-gnueabihf-objcopy", *symbols, path, copy)
    return copy


@pytest.mark.parametrize("library", ["libc.so.6", "libstdc++.so.6"])
def test_every_entry_agrees_with_readelf(library, tmp_path):
    path = system_library(library, CROSS_GCC["arm"])
    listing = run("readelf", "--unwind", with_named_routines(path, tmp_path / library))
    theirs = re.split(r"^(?=0x)", listing, flags=re.MULTILINE)[1:]
    with path.open("rb") as file:
        table = exidx(Elf(file.fileno()))
        ours = [table.entry(row) for row in range(len(table.starts))]
    assert len(ours) > 500

    for entry, text in zip(ours, theirs, strict=True):
        assert entry.start == int(re.match(r"\w+", text)[0], 16) & ~1
        model = re.search(r"Compact model index: (\d)", text)
        assert entry.personality == (
            None if "cantunwind" in text else int(model[1]) if model else GENERIC
        )
        rows = re.findall(r"^  ((?:0x\w\w +)+)(.*)", text, re.MULTILINE)
        if entry.personality is not None:
            assert entry.opcodes == bytes(int(b, 16) for row, _ in rows for b in row.split())
            layout = ehabi.layout_of(entry)
            expected = layout_by_readelf(step.strip() for _, step in rows)
            assert (layout.base, layout.size, dict(layout.saved)) == expected, text
    assert any(entry.personality == GENERIC for entry in ours)


def layout(text):
    return ehabi.layout_of(ExidxEntry(0, 1, bytes.fromhex(text)))


@pytest.mark.parametrize(
    ("opcodes", "size"),
    [
        ("", 0),
        ("3f", 256),
        ("3f 41", 248),
        ("b0 3f", 0),
        ("b2 81 01", 0x204 + 4 * 129),
        ("b3 12", 3 * 8 + 4),
        ("b9", 2 * 8 + 4),
        ("c1", 2 * 8),
        ("c6 23", 4 * 8),
        ("c7 05", 2 * 4),
        ("c8 01", 2 * 8),
        ("c9 87", 8 * 8),
        ("d7", 8 * 8),
        ("b4 b5", 4),
    ],
)
def test_opcodes_that_only_move_sp(opcodes, size):
    assert layout(opcodes) == FrameLayout(SP, size, (), return_register=LR)


@pytest.mark.parametrize(
    ("opcodes", "expected"),
    [
        ("a1", FrameLayout(SP, 8, ((4, -8), (5, -4)), return_register=LR)),
        ("a8 01", FrameLayout(SP, 16, ((4, -16), (LR, -12)), return_register=LR)),
        ("b1 0a", FrameLayout(SP, 8, ((1, -8), (3, -4)), return_register=LR)),
        ("88 08", FrameLayout(SP, 8, ((7, -8), (PC, -4)), return_register=PC)),
        ("9b 40 84 80", FrameLayout(11, 4, ((11, -8), (LR, -4)), return_register=LR)),
        ("86 00", FrameLayout(SP, 8, ((SP, -8), (LR, -4)), return_register=LR)),
        ("85 00 9c", FrameLayout(SP, 8, ((12, -8), (LR, -4), (SP, -8)), return_register=LR)),
    ],
)
def test_opcodes_that_restore_registers(opcodes, expected):
    assert layout(opcodes) == expected


@pytest.mark.parametrize(
    ("opcodes", "outcome"),
    [
        ("80 00", Outcome.CANNOT_UNWIND),
        ("84", Outcome.CORRUPT_TABLE),
        ("b2 ff ff ff ff ff 7f", Outcome.CORRUPT_TABLE),
        *[
            (spare, Outcome.UNSUPPORTED_OPCODE)
            for spare in ("9d", "9f", "b1 00", "b1 10", "b6", "ca", "ff")
        ],
    ],
)
def test_unusable_opcodes(opcodes, outcome):
    with pytest.raises(UnwindError) as raised:
        layout(opcodes)
    assert raised.value.outcome is outcome
