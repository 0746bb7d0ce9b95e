"""/proc/kallsyms, kept in memory and up to date: one reading costs as much as several windows."""

from bisect import bisect_right
from collections.abc import Iterator

from ebpfprof.capture.kernel.code import END_MARK, KernelCode
from ebpfprof.linux.modules import Module

_LINES_PER_PAGE = 32
_MAX_ANSWERS = 1 << 14
_TEXT_START = b" _stext\n"
_OF_OTHERS = (b"]\n", END_MARK)


class KernelIndex:
    """It answers in the lines of that file, which sort and compare unparsed."""

    def __init__(self, code: KernelCode) -> None:
        self._code = code
        self.clear()

    def clear(self) -> None:
        self._modules: frozenset[Module] | None = None  # None until the file has been read
        self._digits = 0
        self._text_start: list[bytes] = []
        # Pages are runs of lines, in order. Joined, a line costs no more than its text.
        self._own_pages: list[bytes] = []
        self._other_pages: list[bytes] = []  # of modules and BPF programs
        self._answers: dict[int, bytes] = {}  # the kernel's, for addresses beyond a mark
        self._can_ask = True
        self._starts: dict[bytes, list[int]] = {}  # of the names that have been asked for

    def lines_for(self, addresses: list[int]) -> list[bytes]:
        """The few, in order, that say all there is to say of these addresses."""
        return self._code.lines_for(addresses, self._look_up)

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        """In the kernel and its modules. Leaves out the names that have none."""
        self._read_if_stale()
        if new := names - self._starts.keys():
            own, of_modules = b"".join(self._own_pages), b"".join(self._other_pages)
            for name in new:
                found = *_starts_in(own, b" %s\n" % name), *_starts_in(of_modules, b" %s\t" % name)
                self._starts[name] = [start for start in found if start]
        return {name: self._starts[name] for name in names if self._starts[name]}

    def end_window(self) -> None:
        if self._code.changes.has_gap or self._code.changes.is_long():
            self._code.start_anew()
            self.clear()

    def _look_up(self, addresses: list[int]) -> list[bytes]:
        self._read_if_stale()
        found = {address: self._listed_line(address) for address in addresses}
        # The file gives no sizes, so a mark may lie before the true end.
        beyond = [address for address, line in found.items() if line.endswith(END_MARK)]
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.clear()
        if self._can_ask and (new := [a for a in beyond if a not in self._answers]):
            lines = self._code.asked(new, self._digits)
            self._can_ask = lines is not None
            if lines:
                self._answers |= {a: _last_before(self._key(a) + b"!", lines) for a in new}
        for address in beyond:
            found[address] = self._answers.get(address) or self._key(address) + END_MARK
        return sorted({*self._text_start, *found.values()} - {b""})

    def _listed_line(self, address: int) -> bytes:
        key = self._key(address) + b"!"  # sorts after its line
        pages = _last_before(key, self._own_pages), _last_before(key, self._other_pages)
        return max(_last_before(key, page.splitlines(keepends=True)) for page in pages)

    def _read_if_stale(self) -> None:
        if self._code.modules == self._modules:
            return
        self.clear()
        self._modules = self._code.modules
        # The kernel's own lines come in order, and need never be in memory all at once.
        others: list[bytes] = []
        for lines in self._code.symbols():
            lines.sort()
            self._digits = lines[0].index(b" ")
            self._text_start += [line for line in lines if line.endswith(_TEXT_START)]
            others += [line for line in lines if line.endswith(_OF_OTHERS)]
            self._own_pages += _paged([line for line in lines if not line.endswith(_OF_OTHERS)])
        self._own_pages.sort()
        self._other_pages = _paged(sorted(others))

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
