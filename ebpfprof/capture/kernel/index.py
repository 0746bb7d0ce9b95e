"""/proc/kallsyms, kept in memory and up to date: one reading costs as much as several windows."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.capture.kernel.code import END_MARK, KernelCode

_LINES_PER_PAGE = 32
_TEXT_START = b" _stext\n"
_OF_PROGRAMS = (b"\t[bpf]\n", END_MARK)
_OF_OTHERS = (b"]\n", END_MARK)


class KernelIndex:
    """It answers in the lines of that file, which sort and compare unparsed."""

    def __init__(self, code: KernelCode) -> None:
        self._code = code
        self.clear()

    def clear(self) -> None:
        self._modules: list[list[bytes]] | None = None  # None until the file has been read
        self._digits = 0
        self._text_start: list[bytes] = []
        # Pages are runs of lines, in order. Joined, a line costs no more than its text.
        self._own_pages: list[bytes] = []
        self._module_pages: list[bytes] = []
        self._programs: list[bytes] = []  # the lines of BPF's, in order
        self._starts: dict[bytes, list[int]] = {}  # of the names that have been asked for

    def lines_for(self, addresses: list[int]) -> list[bytes]:
        """The few, in order, that say all there is to say of these addresses."""
        self._read_if_stale()
        self._enter_programs()
        found = set(self._text_start)
        for address in addresses:
            key = self._key(address) + b"!"  # sorts after its line
            pages = _last_before(key, self._own_pages), _last_before(key, self._module_pages)
            lists = [self._programs, *(page.splitlines(keepends=True) for page in pages)]
            found.add(max(_last_before(key, lines) for lines in lists))
        return sorted(found - {b""})

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        """In the kernel and its modules. Leaves out the names that have none."""
        self._read_if_stale()
        if new := names - self._starts.keys():
            own, of_modules = b"".join(self._own_pages), b"".join(self._module_pages)
            for name in new:
                found = *_starts_in(own, b" %s\n" % name), *_starts_in(of_modules, b" %s\t" % name)
                self._starts[name] = [start for start in found if start]
        return {name: self._starts[name] for name in names if self._starts[name]}

    def end_window(self) -> None:
        """From now on, a program that has gone lends its name no more."""
        for start, end in self._code.forget_the_gone():
            self._remove_programs(start, end)
        self._enter_programs()
        self._code.forget_passing()

    def _read_if_stale(self) -> None:
        modules = _loaded_modules()
        if modules == self._modules:
            return
        self.clear()
        self._modules = modules
        # The kernel's own lines come in order, and need never be in memory all at once.
        others: list[bytes] = []
        for lines in self._code.symbols():
            lines.sort()
            self._digits = lines[0].index(b" ")
            self._text_start += [line for line in lines if line.endswith(_TEXT_START)]
            others += [line for line in lines if line.endswith(_OF_OTHERS)]
            self._own_pages += _paged([line for line in lines if not line.endswith(_OF_OTHERS)])
        self._own_pages.sort()
        others.sort()
        self._programs = [line for line in others if line.endswith(_OF_PROGRAMS)]
        self._module_pages = _paged([line for line in others if not line.endswith(_OF_PROGRAMS)])

    def _enter_programs(self) -> None:
        if not self._programs:  # not even ours: it has not been read, or hides the addresses
            return
        for start, end in self._code.passing_ranges():
            self._remove_programs(start, end)
        for line in self._code.passing_lines(self._digits):
            insort(self._programs, line)

    def _remove_programs(self, start: int, end: int) -> None:
        """What lies before them must not come to reach further."""
        first = bisect_left(self._programs, self._key(start))
        last = bisect_left(self._programs, self._key(end) + b" B")
        if first < last:
            is_closed = first > 0 and self._programs[first - 1].endswith(END_MARK)
            self._programs[first:last] = [] if is_closed else [self._key(start) + END_MARK]

    def _key(self, address: int) -> bytes:
        return b"%0*x" % (self._digits, address)


def _last_before(key: bytes, lines: list[bytes]) -> bytes:
    index = bisect_right(lines, key)
    return lines[index - 1] if index else b""


def _starts_in(text: bytes, ending: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(ending, at + 1)) >= 0:
        yield int(text[text.rfind(b"\n", 0, at) + 1 : at].split()[0], 16)


def _paged(lines: list[bytes]) -> list[bytes]:
    return [b"".join(lines[n : n + _LINES_PER_PAGE]) for n in range(0, len(lines), _LINES_PER_PAGE)]


def _loaded_modules() -> list[list[bytes]]:
    """Each one's name and address."""
    with suppress(OSError), open("/proc/modules", "rb") as file:
        return [line.split()[0:6:5] for line in file]
    return []
