"""Asks the methods about an address, in the order of their trustworthiness."""

# Compiled with mypyc.

from typing import TYPE_CHECKING, Final

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.tables import ElfTables
from ebpfprof.process.images import Image
from ebpfprof.unwind import ehabi
from ebpfprof.unwind.cfi import describes_epilogues
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule, ending_rule, frame_pointer_rule, guessed_rule, layout_rule

if TYPE_CHECKING:
    from ebpfprof.runtimes.go.unwind import GoMethod

MethodFailures = dict[str, Outcome]  # why each method that was asked had no answer

TRAMPOLINE: Final = "trampoline"  # no method: none can be switched off

_LONGEST_CLONE_BYTES: Final = 256
_SHORTEST_CALL_BYTES: Final = 2


class RuleFinder:
    """For one image. Addresses are link addresses; `flag` is the Thumb bit that they lack."""

    def __init__(self, image: Image, arch: Arch, enabled: frozenset[str]) -> None:
        self._image = image
        self._arch = arch
        self._enabled = enabled
        self._borne_out: dict[int, FrameLayout] = {}  # EHABI's frames, by their functions' starts
        self.go = _go_method(image.tables, arch) if "go" in enabled else None
        self._dwarf = DwarfMethod(arch) if "dwarf" in enabled else None
        self._code = (
            CodeMethod(arch, image.tables, "dwarf" in enabled)
            if image.tables and "code" in enabled
            else None
        )

    def at_pc(self, pc: int, flag: int, refusals: MethodFailures) -> Rule:
        rule = self._from_go(pc, True, refusals)
        if rule is not None:
            return rule
        rule = self._from_dwarf(pc, refusals)
        if rule is None and self._code and (stub := self._code.stub_layout(pc | flag)):
            return layout_rule("code", stub, self._arch)
        if rule is None:
            return self._without_dwarf(pc, flag, True, refusals)
        if self._is_right_only_at_calls(pc):
            return self.second_opinion(rule, pc | flag) or rule
        return rule

    def second_opinion(self, by_table: Rule, pc: int) -> Rule | None:
        """What the code says of an interrupted PC, if that is not what DWARF says."""
        if by_table.ending is Outcome.COMPLETE:
            return self._stub_within_root(pc)
        is_plain = by_table.ending is None and by_table.row is None and not by_table.is_signal_frame
        layout = self._code.layout_at(pc, True) if self._code and is_plain else None
        if layout is None:
            return None
        by_code = guessed_rule("code", layout, self._arch)
        return None if by_code.finds_the_same_as(by_table) else by_code

    def at_return_address(
        self, address: int, flag: int, refusals: MethodFailures
    ) -> tuple[Rule, bool]:
        """The rule, and whether the address is a trampoline's, which no call precedes."""
        if rule := self._from_go(address, False, refusals):
            return rule, False
        # A call can be a function's last instruction, so what counts is the byte before.
        rule, tables = self._from_dwarf(address - 1, refusals), self._image.tables
        # Before a trampoline, though, that byte may well be another function's.
        if tables and (rule is None or rule.is_signal_frame or _is_at_edge(tables, address)):
            read = tables.elf.read_at
            if layout := self._arch.trampoline(read, address | flag):
                refusals.clear()
                is_called = layout.is_root and self._arch.follows_call(read, address | flag)
                return layout_rule(TRAMPOLINE, layout, self._arch), not is_called
        if rule is not None and rule.leaves_return_address_in(self._arch.return_register):
            rule, refusals["dwarf"] = None, Outcome.TABLE_DISAGREES  # the call has overwritten it
        rule = rule or self._without_dwarf(address, flag, False, refusals)
        return rule, rule.is_signal_frame

    def may_be_newborn(self, pc: int) -> bool:
        """Right after clone, a table can describe only the parent."""
        tables = self._image.tables
        if tables is None:
            return False
        try:
            if self.go and self.go.covers(pc):
                return self.go.follows_clone(pc)
        except BadFileError:
            pass
        fde = tables.sound_dwarf_entry(pc) if self._dwarf else None
        is_short = fde is None or fde.end - fde.start <= _LONGEST_CLONE_BYTES
        return is_short and self._arch.after_clone(tables.elf.read_at, pc)

    def _stub_within_root(self, pc: int) -> Rule | None:
        """A root's entry may take in small functions that lie behind it, as glibc's _start does."""
        tables, code = self._image.tables, self._code
        address = pc & ~self._arch.instruction_set_mask
        fde = tables.sound_dwarf_entry(address) if tables else None
        if code is None or fde is None or address == fde.start:
            return None
        layout = code.layout_if_called(pc)
        return guessed_rule("code", layout, self._arch) if layout else None

    def _is_right_only_at_calls(self, pc: int) -> bool:
        """As clang 14's tables are, on CPUs with a link register."""
        tables = self._image.tables
        if tables is None or self._code is None or self._arch.return_register == self._arch.pc:
            return False
        fde = tables.sound_dwarf_entry(pc)
        try:
            return fde is not None and pc != fde.start and not describes_epilogues(fde)
        except (BadFileError, UnwindError):
            return False

    def _from_go(self, address: int, is_interrupted: bool, refusals: MethodFailures) -> Rule | None:
        try:
            return self.go.rule_at(address, is_interrupted) if self.go else None
        except BadFileError:
            refusals["go"] = Outcome.CORRUPT_TABLE
            return None

    def _from_dwarf(self, address: int, refusals: MethodFailures) -> Rule | None:
        if self._dwarf is None:
            return None
        tables = self._image.tables
        rule = self._dwarf.rule_at(tables, address) if tables else None
        if rule is None:
            has_table = tables is not None and bool(tables.eh_frame or tables.debug_frame)
            refusals["dwarf"] = Outcome.NO_ENTRY if has_table else Outcome.NO_TABLE
        return rule

    def _without_dwarf(
        self, address: int, flag: int, is_interrupted: bool, refusals: MethodFailures
    ) -> Rule:
        if self._image.is_unreadable:
            return ending_rule(Outcome.FILE_UNREADABLE)
        by_table = self._from_ehabi(address if is_interrupted else address - 1, refusals)
        by_code = None
        if by_table and not is_interrupted:
            by_code = self._check(by_table, address | flag)
            if by_code and ehabi.agree(by_table, by_code):
                is_checked_here = by_code is not by_table
                make_rule = layout_rule if is_checked_here else guessed_rule
                return make_rule("ehabi", by_table, self._arch)
            if by_code:
                refusals["ehabi"] = Outcome.TABLE_DISAGREES
        elif self._code:  # in a prologue or an epilogue, only the code is right
            by_code = self._code.layout_at(address | flag, is_interrupted)
        if by_code:
            return guessed_rule("code", by_code, self._arch)
        # Where the code of an interrupted function is unclear, its frame may be half made.
        code = self._code if is_interrupted else None
        if by_table and not (code and code.may_be_in_prologue(address | flag)):
            return guessed_rule("ehabi", by_table, self._arch)
        if self._code:
            refusals["code"] = Outcome.CODE_UNCLEAR
        if "fp" in self._enabled and not (code and code.can_read()):
            return frame_pointer_rule(self._arch, flag)
        return ending_rule(root_cause(refusals) or Outcome.NO_TABLE)

    def _check(self, by_table: FrameLayout, return_address: int) -> FrameLayout | None:
        """What the code says. Once it has borne an entry out, that holds for the whole function.

        It does not hold for the whole entry, which may cover neighbours.
        """
        tables = self._image.tables
        if self._code is None or tables is None:
            return None
        function = tables.function_start(return_address - _SHORTEST_CALL_BYTES)
        if function is not None and self._borne_out.get(function) == by_table:
            return by_table
        by_code = self._code.layout_at(return_address, False)
        if function is not None and by_code and ehabi.agree(by_table, by_code):
            self._borne_out[function] = by_table
        return by_code

    def _from_ehabi(self, address: int, refusals: MethodFailures) -> FrameLayout | None:
        tables = self._image.tables
        table = tables.exidx if tables and tables.elf.machine == self._arch.elf_machine else None
        if "ehabi" not in self._enabled or table is None:
            return None
        try:
            return ehabi.layout_at(table, address)
        except UnwindError as error:
            refusals["ehabi"] = error.outcome
            return None


def _go_method(tables: ElfTables | None, arch: Arch) -> "GoMethod | None":
    if tables is None or tables.go is None or tables.elf.machine != arch.elf_machine:
        return None
    from ebpfprof.runtimes.go.unwind import go_method  # noqa: PLC0415

    return go_method(tables.elf, tables.go, arch)


def _is_at_edge(tables: ElfTables, return_address: int) -> bool:
    fde = tables.sound_dwarf_entry(return_address - 1)
    return fde is None or return_address in (fde.start + 1, fde.end)


def root_cause(refusals: MethodFailures) -> Outcome | None:
    """What a table said tells the user more than that the guesses after it failed too."""
    by_table = refusals.get("go") or refusals.get("ehabi") or refusals.get("dwarf")
    return by_table or refusals.get("code")


Methods = RuleFinder  # FORWARD  # noqa  # fmt: skip
Refusals = MethodFailures  # FORWARD  # noqa  # fmt: skip
