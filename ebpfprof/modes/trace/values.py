"""Arguments and results as text."""

from ebpfprof.probing.points import PC, Point, Traced
from ebpfprof.probing.recipes import MAX_STRING_BYTES
from ebpfprof.text import printable

_BITS = {"int": 32, "uint": 32}


class Hit:
    """The words that a probe has read, and by their positions the strings behind some."""

    def __init__(self, point: Point, data: bytes, strings: dict[int, bytes]) -> None:
        self._words = memoryview(data).cast("Q")
        self._strings = strings
        self._load_bias = self._words[PC] - point.address

    def text(self, function: Traced, types: tuple[str, ...], start: int, end: int) -> str:
        texts, position = [], start
        for name in types:
            width = 2 if name == "str" and function.is_go else 1
            is_there = position + width <= min(end, len(self._words))
            texts.append(self._one(function, name, position) if is_there else "?")
            position += width
        return ", ".join(texts)

    def _one(self, function: Traced, name: str, position: int) -> str:
        bits = _BITS.get(name, 8 * function.word_size)
        number = self._words[position] % (1 << bits)
        match name:
            case "int" | "long":
                return str(number - (number >> bits - 1 << bits))
            case "uint" | "ulong":
                return str(number)
            case "hex":
                return hex(number)
            case "str":
                return self._string(function, position)
        return "_"

    def _string(self, function: Traced, position: int) -> str:
        address, data = self._words[position], self._strings.get(position)
        length = self._words[position + 1] if function.is_go else MAX_STRING_BYTES
        if not length:
            return '""'
        if not address:
            return "NULL"
        # BPF cannot fault a page in, and a constant may never have been touched.
        if data is None and function.constants:
            data = (
                function.constants.read_at(address - self._load_bias, MAX_STRING_BYTES - 1) or None
            )
        if data is None:
            return "<unreadable>"
        data = data.partition(b"\0")[0][:length]
        is_cut = len(data) < length if function.is_go else len(data) == MAX_STRING_BYTES - 1
        text = data.decode(errors="surrogateescape").replace("\\", "\\\\").replace('"', '\\"')
        return f'"{printable(text)}"{"..." * is_cut}'
