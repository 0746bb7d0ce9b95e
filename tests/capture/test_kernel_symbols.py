"""Kernel frames get the right name or none, in a fake kernel that loads and unloads code."""

import time
from struct import pack

import pytest

from ebpfprof.capture.kernel_symbols import KallsymsCache, KernelCode
from ebpfprof.linux.host import KernelModule
from ebpfprof.symbolize import kernel

TEXT, MODULE, PROGRAMS = 0x8000_0000, 0x9000_0000, 0xA000_0000


class FakeKernel:
    """Takes the place of RunningKernel. As before Linux 5.13, it cannot look addresses up."""

    def __init__(self):
        self.reads = 0
        self.loading = set()  # modules that kallsyms lists, but that are not live yet
        self._modules = {}
        self.code = KernelCode(self)

    def modules(self):
        return frozenset(KernelModule(name, b"", 0) for name in self._modules.keys() - self.loading)

    def kallsyms(self):
        self.reads += 1
        own = [b"%x T f%d\n" % (TEXT + 16 * n, n) for n in range(1, 200)]
        yield [b"%x T _stext\n" % TEXT, *own[:70]]
        modules = [line for lines in self._modules.values() for line in lines]
        yield [*own[70:], b"%x T _etext\n" % (TEXT + 0x1000), *modules]

    def look_up(self, addresses, digits):
        return None

    def load(self, name, start=MODULE):
        self._modules[name] = [
            b"%x t %s_%s\t[%s]\n" % (start + offset, name, function, name)
            for offset, function in ((0, b"first"), (0x100, b"last"))
        ]
        self.code.update()

    def unload(self, name):
        del self._modules[name]
        self.code.update()

    def sample(self, address, at=None):
        """Returns a stack that has the address as its PC, and also as a call site."""
        at = time.monotonic_ns() if at is None else at
        return self.code.changes.with_aliases(pack("<QQ", address, address + 1), at)


@pytest.fixture
def fake():
    return FakeKernel()


@pytest.fixture(params=["recording", "agent"])
def names(request, fake):
    cache = KallsymsCache(fake.code)

    def of(*stacks):
        addresses = [address for stack in stacks for address in kernel.instructions(stack)]
        assert addresses[::2] == addresses[1::2]
        if request.param == "agent":
            lines = cache.lines_for(addresses)
            cache.end_window()
        else:
            [lines] = fake.code.symbols_for(addresses)
        symbols = kernel.symbols_of(lines, addresses)
        return [symbols[address].name if address in symbols else None for address in addresses[::2]]

    return of


def test_the_cache_agrees_with_kallsyms_and_reads_it_once(fake):
    fake.load(b"one")
    fake.code.reset()
    cache, reads = KallsymsCache(fake.code), fake.reads
    addresses = [*range(TEXT - 9, TEXT + 0x1100, 7), *range(MODULE - 9, MODULE + 0x200, 7)]
    answers = [cache.lines_for(addresses) for _ in range(3)]
    assert cache.starts_of({b"f1", b"one_last", b"f"}) == {
        b"f1": [TEXT + 16],
        b"one_last": [MODULE + 0x100],
    }
    assert fake.reads == reads + 1
    assert answers == fake.code.symbols_for(addresses) * 3


def test_modules_that_reuse_an_address(fake, names):
    fake.load(b"neighbour", MODULE - 0x100000)
    fake.load(b"one")
    fake.code.reset()
    stacks = [fake.sample(MODULE + 1)]
    assert names(*stacks) == ["one_first"]
    fake.unload(b"one")
    assert names(*stacks) == [None]
    for name in (b"two", b"three"):
        unseen_at = time.monotonic_ns()
        fake.load(name)
        stacks += [fake.sample(MODULE + 1, unseen_at), fake.sample(MODULE + 0x101)]
        fake.code.update()
        fake.unload(name)
    assert names(*stacks) == [None, None, "two_last", None, "three_last"]


def test_a_module_that_is_seen_only_once_does_not_name_earlier_samples(fake, names):
    early = fake.sample(MODULE + 1)
    fake.load(b"brief")
    fake.unload(b"brief")
    assert names(early) == [None]


def test_a_module_that_is_still_loading_does_not_name_earlier_samples(fake, names):
    early = fake.sample(MODULE + 1)
    fake.loading.add(b"slow")
    fake.load(b"slow")
    assert names(early) == [None]


def test_code_after_a_module_has_no_name(fake, names):
    fake.load(b"one")
    fake.code.reset()
    assert names(fake.sample(MODULE + 0x101), fake.sample(MODULE + 0x20000)) == ["one_last", None]


def test_bpf_programs_that_reuse_an_address(fake, names):
    early = fake.sample(PROGRAMS + 0x11, 5)
    for start, name, at, is_unloaded in [
        (0x10, b"second", 40, True),  # the records of two CPUs come in any order
        (0x10, b"second", 30, False),
        (0x00, b"first", 10, True),
        (0x08, b"third", 50, False),
    ]:
        fake.code.add_bpf_program(PROGRAMS + start, 0x20, name, at, is_unloaded)
    later = [fake.sample(PROGRAMS + 0x11, at) for at in (9, 20, 35, 45, 55)]
    behind = fake.sample(PROGRAMS + 0x40, 9)
    assert names(early, *later, behind) == ["first", "first", None, "second", None, "third", None]


def test_a_bpf_program_does_not_name_earlier_samples(fake, names):
    early = fake.sample(PROGRAMS + 1, 5)
    fake.code.add_bpf_program(PROGRAMS, 0x20, b"late", 10)
    assert names(early, fake.sample(PROGRAMS + 1, 11)) == [None, "late"]


def test_after_lost_records_bpf_programs_have_no_names(fake, names):
    fake.code.add_bpf_program(PROGRAMS, 0x20, b"first", 10)
    before = fake.sample(PROGRAMS + 1, 11)
    fake.code.update(has_lost_records=True)
    stacks = before, fake.sample(PROGRAMS + 1, 12), fake.sample(TEXT + 17)
    assert names(*stacks) == ["first", None, "f1"]
