"""Formats the arguments and results of traced calls."""

from itertools import chain, repeat

from ebpfprof.text import printable
from ebpfprof.uprobes.planning.trace_tables import PC, ProbePoint, TracedFunction, ValueSlot
from ebpfprof.uprobes.specs import MAX_STRING_BYTES

_BITS = {"int": 32, "uint": 32}
_UNKNOWN = ValueSlot()


class HitValues:
    """The words that a probe has read, and the strings that some of them point to."""

    def __init__(self, point: ProbePoint, data: bytes, strings: dict[int, bytes]) -> None:
        self._words = memoryview(data).cast("Q")
        self._strings = strings
        self._load_bias = self._words[PC] - point.address

    def text(self, function: TracedFunction, types: tuple[str, ...], slots: list[ValueSlot]) -> str:
        padded = chain(slots, repeat(_UNKNOWN))
        return ", ".join(self._format(function, *each) for each in zip(types, padded, strict=False))

    def _format(self, function: TracedFunction, name: str, slot: ValueSlot) -> str:
        if slot.constant is not None:
            number = slot.constant
        elif 0 <= slot.position < len(self._words):
            number = self._words[slot.position]
        else:
            return "_" if name == "_" else "?"
        if slot.size:  # the rest of its register may hold anything
            number %= 1 << 8 * slot.size
            number -= number >> 8 * slot.size - 1 << 8 * slot.size if slot.is_signed else 0
        bits = _BITS.get(name, 8 * function.word_size)
        number %= 1 << bits
        match name:
            case "int" | "long":
                return str(number - (number >> bits - 1 << bits))
            case "uint" | "ulong":
                return str(number)
            case "hex":
                return hex(number)
            case "str":
                return self._string(function, number, slot.position)
        return "_"

    def _string(self, function: TracedFunction, address: int, position: int) -> str:
        data = self._strings.get(position)
        length = self._words[position + 1] if function.is_go else MAX_STRING_BYTES
        if not length:
            return '""'
        if not address:
            return "NULL"
        # BPF cannot fault a page in, and a constant may never have been touched.
        if data is None and function.constants:
            link_address = address - self._load_bias
            data = function.constants.read_at(link_address, MAX_STRING_BYTES - 1) or None
        if data is None:
            return "<unreadable>"
        data = data.partition(b"\0")[0][:length]
        is_cut = len(data) < length if function.is_go else len(data) == MAX_STRING_BYTES - 1
        text = data.decode(errors="surrogateescape").replace("\\", "\\\\").replace('"', '\\"')
        return f'"{printable(text)}"{"..." * is_cut}'
