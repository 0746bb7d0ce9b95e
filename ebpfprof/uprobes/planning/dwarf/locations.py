"""Translates the DWARF locations of a function's arguments into fetch arguments."""

from contextlib import suppress
from typing import Any

from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.dwarf.structs import DWARFStructs

from ebpfprof.uprobes.planning.code import FileCode
from ebpfprof.uprobes.planning.dwarf.markers import PARSE_ERRORS
from ebpfprof.uprobes.planning.dwarf.parameters import Parameter, Prototype, TypeKind
from ebpfprof.uprobes.planning.patterns import Argument
from ebpfprof.uprobes.specs import FetchArg, argument

_CALL_FRAME_CFA = b"\x9c"
_DISPLACEMENTS = range(-1 << 31, 1 << 31)

_Operation = tuple[str, list[Any]]


class _UnsupportedError(Exception):
    """A probe cannot compute this location."""


class ArgumentLocator:
    """For one probe. `is_entry` means the function's entry, where its frame does not exist yet."""

    def __init__(self, code: FileCode, prototype: Prototype, address: int, is_entry: bool) -> None:
        self._code = code
        self._arch = arch = code.arch
        self._prototype = prototype
        self._address = address
        self._is_entry = is_entry
        self._registers = set(dict(arch.kernel.saved_registers)[arch.elf_machine]) - {-1}
        self._parser = DWARFExprParser(DWARFStructs(True, 32, arch.word_size, 5))

    def arguments(self, count: int, follows_abi: bool) -> list[Argument]:
        """The integer arguments. If `count` needs more, the others are included as unknown."""
        prototype, arch = self._prototype, self._arch
        follows_abi = follows_abi and not prototype.has_own_convention
        position = self._first_position() if follows_abi else None
        by_parameter = []
        for parameter in prototype.parameters:
            words = self._words(parameter)
            by_parameter.append(self._arguments_of(parameter, words, position))
            is_plain = parameter.type.kind is not TypeKind.AGGREGATE and words <= 1
            if position is not None:
                is_on_stack = parameter.type.kind is TypeKind.FLOAT and not arch.calling.arguments
                position = position + words if is_plain and not is_on_stack else None
        found = [each for words in by_parameter for each in words]
        if prototype.is_variadic and position is not None:
            found += [Argument(argument(arch, position + n)) for n in range(count - len(found))]
        if len(found) < count:
            found = [each for words in by_parameter for each in words or [Argument()]]
        return found

    def _first_position(self) -> int | None:
        """A large result goes where a hidden first argument points."""
        result, arch = self._prototype.result, self._arch
        if result.kind is not TypeKind.AGGREGATE or arch.name == "arm64":
            return 0
        if result.size > 2 * arch.word_size:
            return 1
        return 0 if self._prototype.is_c and arch.word_size == 8 else None

    def _words(self, parameter: Parameter) -> int:
        words = -(-parameter.type.size // self._arch.word_size)
        if parameter.type.kind is TypeKind.FLOAT:
            return 0
        if words > 2:  # C copies it to the stack, and others mostly pass its address
            return 0 if self._prototype.is_c else 1
        return max(words, 1)

    def _arguments_of(
        self, parameter: Parameter, words: int, position: int | None
    ) -> list[Argument]:
        size, word_size = parameter.type.size, self._arch.word_size
        unknown = Argument(size=size if size < word_size else 0, is_signed=parameter.type.is_signed)
        if words == 0 or size > 2 * word_size:
            return [unknown] * words
        if parameter.constant is not None:
            shifts = range(0, 8 * words * word_size, 8 * word_size)
            return [unknown._replace(constant=parameter.constant >> shift) for shift in shifts]
        with suppress(_UnsupportedError, ValueError, *PARSE_ERRORS):
            values = self._values(parameter, words)
            return [self._argument(unknown, value) for value in values]
        # In unoptimised code, the location is valid only after the prologue.
        is_kept = parameter.expression or parameter.listed
        if (
            is_kept
            and position is not None
            and words == 1
            and parameter.type.kind is TypeKind.INTEGER
        ):
            return [unknown._replace(value=argument(self._arch, position))]
        return [unknown] * words

    def _argument(self, unknown: Argument, value: FetchArg | None) -> Argument:
        if value and value == FetchArg(displacement=value.displacement):
            return unknown._replace(constant=value.displacement)
        is_readable = value and value.displacement in _DISPLACEMENTS and 0 < value.scale < 256
        return unknown._replace(value=value) if is_readable else unknown

    def _values(self, parameter: Parameter, words: int) -> list[FetchArg | None]:
        address = self._address
        # Several entries may start here, one per statement. The first is for the entry.
        covering = [e for start, _, e in parameter.listed if start == address]
        covering += [e for start, end, e in parameter.listed if start < address < end]
        operations = self._parse(covering[0] if covering else parameter.expression)
        values: list[FetchArg | None] = []
        piece: list[_Operation] = []
        for name, operands in [*operations, ("piece", [0])]:
            if name != "piece":
                piece.append((name, operands))
            elif len(values) < words:
                is_last = len(values) == words - 1
                is_whole = operands[0] in (0, self._arch.word_size) or (is_last and piece)
                if not is_whole or not (piece or operands[0]):
                    raise _UnsupportedError
                values.append(self._location(piece, bool(covering)) if piece else None)
                piece = []
        if len(values) < words:
            raise _UnsupportedError
        return values

    def _parse(self, expression: bytes) -> list[_Operation]:
        return _operations(self._parser.parse_expr(expression))

    def _location(self, operations: list[_Operation], is_listed: bool) -> FetchArg:
        """A location that is not from a list is valid only once the argument has been stored."""
        if (register := _register_of(operations)) is not None:
            is_early = self._is_entry and not is_listed
            if is_early and register not in self._arch.calling.arguments:
                raise _UnsupportedError
            return self._register(register)
        if operations[-1][0] == "stack_value":
            return self._evaluate(operations[:-1])
        if self._is_entry:  # only what the caller has put on the stack is there yet
            name, operands = operations[0]
            is_from_cfa = name == "fbreg" and self._prototype.frame_base == _CALL_FRAME_CFA
            if not is_from_cfa or operands[0] < 0:
                raise _UnsupportedError
        elif not is_listed:
            raise _UnsupportedError
        return _plain(self._evaluate(operations))._replace(is_memory=True)

    def _evaluate(self, operations: list[_Operation]) -> FetchArg:
        stack: list[FetchArg] = []
        for name, operands in operations:
            if name.startswith("lit"):
                stack.append(FetchArg(displacement=int(name[3:])))
            elif name.startswith("const") and len(name) <= len("const8u") and name != "constx":
                stack.append(FetchArg(displacement=operands[0]))
            elif name.startswith("breg"):
                register = self._register(operands[0] if name == "bregx" else int(name[4:]))
                stack.append(register._replace(displacement=operands[-1]))
            elif name == "fbreg":
                stack.append(_sum(self._frame_base(), FetchArg(displacement=operands[0])))
            elif name == "addr":
                stack.append(FetchArg(self._arch.pc, displacement=operands[0] - self._address))
            elif name.endswith("entry_value") and self._is_entry:
                stack.append(self._register(_register_of(_operations(operands[0]))))
            elif name == "plus_uconst":
                stack.append(_sum(stack.pop(), FetchArg(displacement=operands[0])))
            elif name == "deref":
                stack.append(_plain(stack.pop())._replace(is_memory=True))
            else:
                right = stack.pop()
                stack.append(_combined(name, stack.pop(), right))
        return stack[-1]

    def _frame_base(self) -> FetchArg:
        base = self._prototype.frame_base
        if base == _CALL_FRAME_CFA and (cfa := self._code.cfa_at(self._address)):
            return self._register(cfa[0])._replace(displacement=cfa[1])
        return self._register(None if self._is_entry else _register_of(self._parse(base)))

    def _register(self, number: int | None) -> FetchArg:
        if number is None or number not in self._registers:
            raise _UnsupportedError
        return FetchArg(number)


def _operations(parsed: list[Any]) -> list[_Operation]:
    return [(each.op_name.removeprefix("DW_OP_"), each.args) for each in parsed]


def _register_of(operations: list[_Operation]) -> int | None:
    name = operations[0][0] if len(operations) == 1 else ""
    return int(name[3:]) if name.startswith("reg") and name[3:].isdigit() else None


def _plain(value: FetchArg) -> FetchArg:
    if value.is_memory:
        raise _UnsupportedError
    return value


def _sum(left: FetchArg, right: FetchArg) -> FetchArg:
    sides = _plain(left), _plain(right)
    terms = [(r, scale) for v in sides for r, scale in ((v.base, 1), (v.scaled, v.scale)) if r >= 0]
    terms.sort(key=lambda term: term[1])
    base = terms.pop(0)[0] if terms and terms[0][1] == 1 else -1
    if len(terms) > 1:
        raise _UnsupportedError
    scaled, scale = terms[0] if terms else (-1, 1)
    return FetchArg(base, scaled, scale, left.displacement + right.displacement)


def _combined(name: str, left: FetchArg, right: FetchArg) -> FetchArg:
    if name == "plus":
        return _sum(left, right)
    number = right.displacement
    if right == FetchArg(displacement=number):
        if name == "minus":
            return _sum(left, FetchArg(displacement=-number))
        factor = number if name == "mul" else 1 << number if name == "shl" and number < 8 else 0
        if factor > 0 and _plain(left).scaled < 0:
            return FetchArg(-1, left.base, factor, left.displacement * factor)
    raise _UnsupportedError
