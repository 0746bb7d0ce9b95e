"""Makes the rule for an address, by trying the unwinding methods from the most reliable down."""

# Compiled with mypyc.

from typing import TYPE_CHECKING, Final, Protocol

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.tables import ElfTables
from ebpfprof.process.images import Image
from ebpfprof.unwind import ehabi, greenlets
from ebpfprof.unwind.cfi import describes_epilogues
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule, ending_rule, frame_pointer_rule, guessed_rule, layout_rule

if TYPE_CHECKING:
    from ebpfprof.unwind.analysis import FrameAnalyzer

MethodFailures = dict[str, Outcome]  # why each method that was tried gave no rule

TRAMPOLINE: Final = "trampoline"  # not in METHODS, since it cannot be turned off

# A library for fibers may give the first frame a function to return to. A wrong table can also
# lead to a function pointer, so the unwinder decides whether this is a root.
PLANTED: Final = ending_rule(Outcome.BAD_PC)

_NATIVE_METHODS: Final = ("dwarf", "ehabi", "code")
_LONGEST_CLONE_BYTES: Final = 256
_SHORTEST_CALL_BYTES: Final = 2


class RuntimeMethod(Protocol):
    """Unwinds by a runtime's own table in a file. Its methods may raise BadFileError."""

    @property
    def name(self) -> str:
        """As in METHODS."""

    def rule_at(self, address: int, is_interrupted: bool) -> Rule | None: ...

    def covers(self, pc: int) -> bool: ...

    def follows_clone(self, pc: int) -> bool: ...


class RuleFinder:
    """Makes the rules of one image. Addresses are link addresses, without the Thumb bit."""

    def __init__(self, image: Image, arch: Arch, enabled: frozenset[str]) -> None:
        self._image = image
        self._arch = arch
        self.enabled = enabled
        self._confirmed: dict[int, FrameLayout] = {}  # EHABI layouts, by function start
        self.runtime_method = _runtime_method(image.tables, arch, enabled)
        self._dwarf = DwarfMethod(arch) if "dwarf" in enabled else None
        self._code = (
            CodeMethod(arch, image.tables, "dwarf" in enabled)
            if image.tables and "code" in enabled
            else None
        )
        self._greenlets: greenlets.GreenletRoots | None = None
        is_greenlet = "greenlet." in image.path and greenlets.is_module(image.path)
        if is_greenlet and image.tables and self._code:
            self._greenlets = greenlets.GreenletRoots(arch, image.tables, self._code)

    def analyzer(self) -> "FrameAnalyzer | None":
        return self._code.analyzer if self._code else None

    def at_pc(self, pc: int, thumb_bit: int, failures: MethodFailures) -> Rule:
        """The rule for an interrupted PC. Adds to `failures` the methods that gave none."""
        rule = self._from_runtime(pc, True, failures)
        if rule is not None:
            return rule
        if self._greenlets is not None and not thumb_bit and self._greenlets.covers(pc):
            return ending_rule(Outcome.COMPLETE)
        rule = self._from_dwarf(pc, failures)
        if rule is None and self._code and (stub := self._code.stub_layout(pc | thumb_bit)):
            return layout_rule("code", stub, self._arch)
        if rule is None:
            return self._without_dwarf(pc, thumb_bit, True, failures)
        if self._is_valid_only_at_calls(pc):
            return self.alternative_rule(rule, pc | thumb_bit) or rule
        return rule

    def alternative_rule(self, by_table: Rule, pc: int) -> Rule | None:
        """The rule from code analysis for an interrupted PC, if it differs from DWARF's."""
        if by_table.ending is Outcome.COMPLETE:
            return self._stub_within_root(pc)
        is_plain = by_table.ending is None and by_table.row is None and not by_table.is_signal_frame
        layout = self._code.layout_at(pc, True) if self._code and is_plain else None
        if layout is None:
            return None
        by_code = guessed_rule("code", layout, self._arch)
        return None if by_code.is_equivalent_to(by_table) else by_code

    def at_return_address(
        self, address: int, thumb_bit: int, failures: MethodFailures
    ) -> tuple[Rule, bool]:
        """The rule, and whether the address is a trampoline's, which no call precedes."""
        if rule := self._from_runtime(address, False, failures):
            return rule, False
        # A call can be a function's last instruction, so look up the byte before.
        rule, tables = self._from_dwarf(address - 1, failures), self._image.tables
        if self._greenlets is not None and not thumb_bit and self._greenlets.covers(address - 1):
            return ending_rule(Outcome.COMPLETE), False
        # Before a trampoline, however, that byte may belong to another function.
        if tables and (rule is None or rule.is_signal_frame or _is_at_fde_edge(tables, address)):
            read = tables.elf.read_at
            if layout := self._arch.patterns.trampoline(read, address | thumb_bit):
                failures.clear()
                is_called = layout.is_root and self._arch.follows_call(read, address | thumb_bit)
                return layout_rule(TRAMPOLINE, layout, self._arch), not is_called
            if self._is_called_by_return(tables, address, thumb_bit):
                return PLANTED, True
        if rule is not None and rule.leaves_return_address_in(self._arch.return_register):
            rule, failures["dwarf"] = None, Outcome.TABLE_DISAGREES  # the call has overwritten it
        rule = rule or self._without_dwarf(address, thumb_bit, False, failures)
        return rule, rule.is_signal_frame

    def follows_clone(self, pc: int) -> bool:
        """Right after clone, a table describes only the parent thread."""
        tables = self._image.tables
        if tables is None:
            return False
        try:
            if self.runtime_method is not None and self.runtime_method.covers(pc):
                return self.runtime_method.follows_clone(pc)
        except BadFileError:
            pass
        fde = tables.fde_if_valid(pc) if self._dwarf else None
        is_short = fde is None or fde.end - fde.start <= _LONGEST_CLONE_BYTES
        return is_short and self._arch.patterns.after_clone(tables.elf.read_at, pc)

    def is_confirmed_by_code(self, by_table: Rule, pc: int) -> bool:
        """For an interrupted PC."""
        layout = self._code.layout_at(pc, True) if self._code else None
        return layout is not None and (layout.base, layout.size) == (by_table.base, by_table.size)

    def _is_called_by_return(self, tables: ElfTables, address: int, thumb_bit: int) -> bool:
        """Whether a return address is the start of a function, and no call precedes it."""
        fde = tables.fde_if_valid(address) if self._dwarf else None
        if fde is None or fde.start != address or fde.cie.is_signal_frame:
            return False
        return not self._arch.follows_call(tables.elf.read_at, address | thumb_bit)

    def _stub_within_root(self, pc: int) -> Rule | None:
        """A root's FDE may also cover small functions after it, as that of glibc's _start does."""
        tables, code = self._image.tables, self._code
        address = pc & ~self._arch.instruction_set_mask
        fde = tables.fde_if_valid(address) if tables else None
        if code is None or fde is None or address == fde.start:
            return None
        layout = code.analyzer.layout_if_called(pc) if code.analyzer else None
        return guessed_rule("code", layout, self._arch) if layout else None

    def _is_valid_only_at_calls(self, pc: int) -> bool:
        """True of clang 14's tables on CPUs with a link register."""
        tables = self._image.tables
        if tables is None or self._code is None or self._arch.return_register == self._arch.pc:
            return False
        fde = tables.fde_if_valid(pc)
        try:
            return fde is not None and pc != fde.start and not describes_epilogues(fde)
        except (BadFileError, UnwindError):
            return False

    def _from_runtime(
        self, address: int, is_interrupted: bool, failures: MethodFailures
    ) -> Rule | None:
        method = self.runtime_method
        if method is None:
            return None
        try:
            return method.rule_at(address, is_interrupted)
        except BadFileError:
            failures[method.name] = Outcome.CORRUPT_TABLE
            return None

    def _from_dwarf(self, address: int, failures: MethodFailures) -> Rule | None:
        if self._dwarf is None:
            return None
        tables = self._image.tables
        rule = self._dwarf.rule_at(tables, address) if tables else None
        if rule is None:
            has_table = tables is not None and bool(tables.eh_frame or tables.debug_frame)
            failures["dwarf"] = Outcome.NO_ENTRY if has_table else Outcome.NO_TABLE
        return rule

    def _without_dwarf(
        self, address: int, thumb_bit: int, is_interrupted: bool, failures: MethodFailures
    ) -> Rule:
        if self._image.is_unreadable:
            return ending_rule(Outcome.FILE_UNREADABLE)
        by_table = self._from_ehabi(address if is_interrupted else address - 1, failures)
        by_code = None
        if by_table and not is_interrupted:
            by_code = self._check_against_code(by_table, address | thumb_bit)
            if by_code and ehabi.agree(by_table, by_code):
                is_checked_here = by_code is not by_table
                make_rule = layout_rule if is_checked_here else guessed_rule
                return make_rule("ehabi", by_table, self._arch)
            if by_code:
                failures["ehabi"] = Outcome.TABLE_DISAGREES
        elif self._code:  # in a prologue or an epilogue, only the code is right
            by_code = self._code.layout_at(address | thumb_bit, is_interrupted)
        if by_code:
            return guessed_rule("code", by_code, self._arch)
        # If the code of an interrupted function is unclear, its frame may be incomplete.
        code = self._code if is_interrupted else None
        analyzer = code.analyzer if code else None
        if by_table and not (analyzer and analyzer.may_be_in_prologue(address | thumb_bit)):
            return guessed_rule("ehabi", by_table, self._arch)
        if self._code:
            failures["code"] = Outcome.CODE_UNCLEAR
        if "fp" in self.enabled and not (code and code.is_better_than_fp()):
            return frame_pointer_rule(self._arch, thumb_bit)
        return ending_rule(root_cause(failures) or Outcome.NO_TABLE)

    def _check_against_code(self, by_table: FrameLayout, return_address: int) -> FrameLayout | None:
        """The layout from code analysis, which is skipped once it has confirmed the function.

        A confirmation does not extend to the whole EHABI entry, which may cover other functions.
        """
        tables = self._image.tables
        if self._code is None or tables is None:
            return None
        function = tables.function_start(return_address - _SHORTEST_CALL_BYTES)
        if function is not None and self._confirmed.get(function) == by_table:
            return by_table
        by_code = self._code.layout_at(return_address, False)
        if function is not None and by_code and ehabi.agree(by_table, by_code):
            self._confirmed[function] = by_table
        return by_code

    def _from_ehabi(self, address: int, failures: MethodFailures) -> FrameLayout | None:
        tables = self._image.tables
        table = tables.exidx if tables and tables.elf.machine == self._arch.elf_machine else None
        if "ehabi" not in self.enabled or table is None:
            return None
        try:
            return ehabi.layout_at(table, address)
        except UnwindError as error:
            failures["ehabi"] = error.outcome
            return None


def _runtime_method(
    tables: ElfTables | None, arch: Arch, enabled: frozenset[str]
) -> RuntimeMethod | None:
    table = tables.runtime_table if tables and tables.elf.machine == arch.elf_machine else None
    method: RuntimeMethod | None = None if table is None else table.unwind_method(arch)
    return method if method is not None and method.name in enabled else None


def _is_at_fde_edge(tables: ElfTables, return_address: int) -> bool:
    fde = tables.fde_if_valid(return_address - 1)
    return fde is None or return_address in (fde.start + 1, fde.end)


def root_cause(failures: MethodFailures) -> Outcome | None:
    """The most specific table's failure. It is more useful than that of a later guess."""
    for method, outcome in failures.items():
        if method not in _NATIVE_METHODS:
            return outcome
    return failures.get("ehabi") or failures.get("dwarf") or failures.get("code")
