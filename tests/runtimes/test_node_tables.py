"""V8's tables and strings, assembled by the tests."""

import random
from struct import pack

import pytest

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.runtimes.v8.functions import Script, line_ends
from ebpfprof.runtimes.v8.layout import Layout, LayoutError
from ebpfprof.runtimes.v8.maglev import maglev_positions
from ebpfprof.runtimes.v8.positions import baseline_positions, source_positions
from ebpfprof.runtimes.v8.rules import rules_for
from ebpfprof.runtimes.v8.wasm_names import function_names


def wide(text):
    return text.encode("utf-16-le"), True


@pytest.mark.parametrize(
    "parts",
    [
        [(b"ab\ncd\nX", False)],
        [(b"a\r", False), (b"\ncd\rX", False)],
        [wide("\U0001f600\u2028"), wide("\u0a0a\u0d0a\nX")],
    ],
)
def test_lines_end_where_javascript_ends_them(parts):
    script = Script("a.js", 1, line_ends(iter(parts)))
    assert [script.line_at(offset) for offset in range(9)] == [1, 1, 1, 2, 2, 2, 3, 3, 0]


def test_a_build_with_compressed_pointers_is_refused():
    with pytest.raises(LayoutError, match="v8dbg_TaggedSize = 4"):
        Layout({"TaggedSize": 4}, 13)


def test_garbage_in_the_tables_raises_nothing():
    dice = random.Random(0)

    def garbage():
        alphabet = dice.choice((range(256), range(8), b"\0\1\4name\7\x0f\x85\x47\x4b\xff"))
        return bytes(dice.choices(alphabet, k=dice.choice((0, 3, 40, 400))))

    for _ in range(500):
        positions = source_positions(garbage(), dice.choice((1, 2)))
        baseline = baseline_positions(garbage(), garbage(), garbage(), positions)
        calls = [dice.getrandbits(34) for _ in range(8)]
        maglev = maglev_positions(garbage(), garbage(), garbage(), dice.randrange(500), calls)
        assert all(0 <= table.at(dice.randrange(99)) < 1 << 47 for table in (baseline, maglev))
        wire = garbage()
        names = function_names(lambda at, size, wire=wire: wire[at : at + size], 0, len(wire))
        assert len(names) <= len(wire)


# mov x0, x1; stp fp, lr, [sp, #-16]!; mov fp, sp; bl; mov sp, fp; ldp fp, lr, [sp], #16; ret
ARM64_FUNCTION = (
    0xAA0103E0,
    0xA9BF7BFD,
    0x910003FD,
    0x94000010,
    0x910003BF,
    0xA8C17BFD,
    0xD65F03C0,
)


def test_an_arm64_function_has_its_frame_between_its_prologue_and_epilogue():
    code, rules = pack("<7I", *ARM64_FUNCTION), rules_for(ARM64.elf_machine)
    found = [rules.in_stub(lambda at, size: code[at : at + size], pc) for pc in range(0, 28, 4)]
    assert [rule.is_frame_record for rule in found] == [False] * 3 + [True] * 3 + [False]
