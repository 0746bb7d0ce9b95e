"""Kernel frames get the right name or none, in a made-up kernel whose code comes and goes."""

import time
from struct import pack

import pytest

from ebpfprof.capture.kernel_symbols import KallsymsCache, KernelCode
from ebpfprof.linux.host import Module
from ebpfprof.symbolize import kernel

TEXT, MODULE, PROGRAMS = 0x8000_0000, 0x9000_0000, 0xA000_0000


class MadeUpKernel(KernelCode):
    """It cannot be asked, as before Linux 5.13."""

    def __init__(self):
        super().__init__()
        self._watch, self.modules = self, frozenset()
        self.present = {}
        self.readings = 0

    def loaded(self):
        return frozenset(Module(name, b"", 0) for name in self.present)

    def load(self, name, start=MODULE):
        self.present[name] = [
            b"%x t %s_%s\t[%s]\n" % (start + offset, name, function, name)
            for offset, function in ((0, b"first"), (0x100, b"last"))
        ]
        self.follow(False)

    def unload(self, name):
        del self.present[name]
        self.follow(False)

    def asked(self, addresses, digits):
        return None

    def _listed(self):
        self.readings += 1
        own = [b"%x T f%d\n" % (TEXT + 16 * n, n) for n in range(1, 200)]
        yield [b"%x T _stext\n" % TEXT, *own[:70]]
        modules = [line for lines in self.present.values() for line in lines]
        yield [*own[70:], b"%x T _etext\n" % (TEXT + 0x1000), *modules]

    def sample(self, address, at=None):
        """A stack with the address as its PC, and in a call."""
        at = time.monotonic_ns() if at is None else at
        return self.changes.with_aliases(pack("<QQ", address, address + 1), at)


@pytest.fixture
def code():
    return MadeUpKernel()


@pytest.fixture(params=["recording", "agent"])
def names(request, code):
    index = KallsymsCache(code)

    def of(*stacks):
        addresses = [address for stack in stacks for address in kernel.instructions(stack)]
        assert addresses[::2] == addresses[1::2]
        if request.param == "agent":
            lines = index.lines_for(addresses)
            index.end_window()
        else:
            [lines] = code.symbols_for(addresses)
        symbols = kernel.symbols_of(lines, addresses)
        return [symbols[address].name if address in symbols else None for address in addresses[::2]]

    return of


def test_the_index_answers_as_the_list_does_and_reads_it_once(code):
    code.load(b"one")
    code.start_anew()
    index, readings = KallsymsCache(code), code.readings
    addresses = [*range(TEXT - 9, TEXT + 0x1100, 7), *range(MODULE - 9, MODULE + 0x200, 7)]
    answers = [index.lines_for(addresses) for _ in range(3)]
    assert index.starts_of({b"f1", b"one_last", b"f"}) == {
        b"f1": [TEXT + 16],
        b"one_last": [MODULE + 0x100],
    }
    assert code.readings == readings + 1
    assert answers == code.symbols_for(addresses) * 3


def test_modules_that_have_one_address_in_turn(code, names):
    code.load(b"neighbour", MODULE - 0x100000)
    code.load(b"one")
    code.start_anew()
    stacks = [code.sample(MODULE + 1)]
    assert names(*stacks) == ["one_first"]
    code.unload(b"one")
    assert names(*stacks) == [None]
    for name in (b"two", b"three"):
        unseen_at = time.monotonic_ns()
        code.load(name)
        stacks += [code.sample(MODULE + 1, unseen_at), code.sample(MODULE + 0x101)]
        code.follow(False)
        code.unload(name)
    assert names(*stacks) == [None, None, "two_last", None, "three_last"]


def test_code_behind_a_module_has_no_name(code, names):
    code.load(b"one")
    code.start_anew()
    assert names(code.sample(MODULE + 0x101), code.sample(MODULE + 0x20000)) == ["one_last", None]


def test_programs_that_have_one_address_in_turn(code, names):
    early = code.sample(PROGRAMS + 0x11, 5)
    for start, name, at, is_gone in [
        (0x10, b"second", 40, True),  # the records of two CPUs come in any order
        (0x10, b"second", 30, False),
        (0x00, b"first", 10, True),
        (0x08, b"third", 50, False),
    ]:
        code.add(PROGRAMS + start, 0x20, name, at, is_gone)
    later = [code.sample(PROGRAMS + 0x11, at) for at in (9, 20, 35, 45, 55)]
    behind = code.sample(PROGRAMS + 0x40, 9)
    assert names(early, *later, behind) == ["first", "first", None, "second", None, "third", None]


def test_a_program_lends_no_name_to_what_was_there_before(code, names):
    early = code.sample(PROGRAMS + 1, 5)
    code.add(PROGRAMS, 0x20, b"late", 10)
    assert names(early, code.sample(PROGRAMS + 1, 11)) == [None, "late"]


def test_after_lost_records_programs_lend_no_names(code, names):
    code.add(PROGRAMS, 0x20, b"first", 10)
    before = code.sample(PROGRAMS + 1, 11)
    code.follow(has_gap=True)
    stacks = before, code.sample(PROGRAMS + 1, 12), code.sample(TEXT + 17)
    assert names(*stacks) == ["first", None, "f1"]
