"""The `go` method: frames by the sizes in Go's own table.

Where the runtime moves to another stack, the way out depends on the sample. The rule then has a
role, by which `runtimes.go` knows what to do.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.go import GO_ABIS, GoAbi, Slots
from ebpfprof.binary.elf import Elf
from ebpfprof.native import i64, vec
from ebpfprof.runtimes.go.pclntab_records import GoCode, GoFunction
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule

PLAIN: Final = 0
PANIC: Final = 1  # Go shows a wrapper that calls one of these
SCHEDULER: Final = 2  # which has let go of the goroutine that called it
# These switch stacks:
SYSTEMSTACK: Final = 3
MCALL: Final = 4
MORESTACK: Final = 5
GOGO: Final = 6
CGO_CALL: Final = 7
CGO_CALLBACK: Final = 8

_ROLES: Final = {
    "runtime.gopanic": PANIC,
    "runtime.sigpanic": PANIC,
    "runtime.panicwrap": PANIC,
    "runtime.schedule": SCHEDULER,
    "runtime.systemstack": SYSTEMSTACK,
    "runtime.mcall": MCALL,
    "runtime.morestack": MORESTACK,
    "gogo": GOGO,
    "runtime.asmcgocall": CGO_CALL,
    "runtime.cgocallback": CGO_CALLBACK,
}
# A signal handler makes it look as if the interrupted instruction had called these.
_INJECTED: Final = ("runtime.asyncPreempt", "runtime.sigpanic", "runtime.debugCallV2")
_INJECTED_BYTES: Final = 16  # where there is a link register, it goes on the stack first
_MAX_FRAME_BYTES: Final = 1 << 31
_MAX_ASSEMBLY_BYTES: Final = 1024  # of the functions whose code is read


class GoRule(Rule):
    def __init__(self, role: i64) -> None:
        super().__init__("go")
        self.role = role
        self.is_wrapper = False  # and nothing else is inlined here
        # For those that switch stacks:
        self.function_start = 0
        self.function_end = 0
        self.goroutine_slot: i64 = 0  # for CGO_CALL
        self.depth_slot: i64 = 0

    def shape(self) -> tuple[object, ...]:
        """Whole only for one whose role switches no stacks."""
        return self.role, self.is_wrapper, super().shape()


class GoMethod:
    """Addresses are link addresses. May raise BadFileError."""

    def __init__(self, elf: Elf, code: GoCode, arch: Arch, abi: GoAbi) -> None:
        self._elf = elf
        self._code = code
        self._arch = arch
        self._abi = abi
        self._shapes: dict[tuple[object, ...], GoRule] = {}  # a few hundred serve all sites

    def rule_at(self, address: int, is_interrupted: bool) -> Rule | None:
        """None outside Go code, and in the signal trampoline, which other methods know."""
        inside = address if is_interrupted else address - 1
        function = self._code.function_at(inside)
        if function is None:
            return None
        name = self._code.name_of(function.symbol)
        is_at_end = not function.frame_sizes().covers(address)
        if name.startswith("runtime.sigreturn") or (is_at_end and self._is_trampoline(address)):
            return None
        rule = GoRule(_ROLES.get(name, PLAIN))
        if rule.role >= SYSTEMSTACK:
            rule.function_start, rule.function_end = function.start, function.end
        rule.base, rule.return_register = self._arch.sp, self._arch.return_register
        if function.symbol.is_wrapper:
            rule.role = PLAIN  # between the calling conventions, one has its callee's name
            rule.is_wrapper = all(symbol.is_wrapper for symbol, _ in function.calls_at(inside))
        size = function.frame_sizes().at(inside)
        if function.is_top_frame and name != "runtime.sigtramp":
            rule.ending = Outcome.COMPLETE
        elif not -self._abi.pushed_bytes <= size < _MAX_FRAME_BYTES:
            rule.ending = Outcome.CORRUPT_TABLE
        else:
            self._set_frame(rule, size)
            if not function.symbol.is_wrapper:
                self._amend(rule, function, name, address, is_interrupted)
        return rule if rule.role >= SYSTEMSTACK else self._shapes.setdefault(rule.shape(), rule)

    def covers(self, pc: int) -> bool:
        return self._code.function_at(pc) is not None

    def follows_clone(self, pc: int) -> bool:
        call = self._abi.system_call
        if self._elf.read_at(pc - len(call), len(call)) != call:
            return False
        function = self._code.function_at(pc)
        return function is not None and self._code.name_of(function.symbol) == "runtime.clone"

    def _is_trampoline(self, address: int) -> bool:
        return self._arch.trampoline(self._elf.read_at, address) is not None

    def _set_frame(self, rule: GoRule, size: int) -> None:
        """With a link register, a function that has a frame saves it at the bottom."""
        pushed, link = self._abi.pushed_bytes, self._arch.return_register
        rule.size = size + pushed
        if size < 0:
            rule.return_register = self._abi.popped_return
        elif rule.size:
            _save(rule, ((link, -(pushed or size)),))

    def _amend(
        self, rule: GoRule, function: GoFunction, name: str, address: int, is_interrupted: bool
    ) -> None:
        if rule.role >= SYSTEMSTACK:
            rule.switches_stacks = True
            slots = self._abi.cgo_call_slots(self._code_of(function, function.end))
            rule.goroutine_slot, rule.depth_slot = slots
        elif name in _INJECTED:
            self._inject(rule)
        elif name == "runtime.clone" and self._is_in_child(function, address):
            rule.ending = Outcome.COMPLETE
        elif name == "crosscall2":
            self._return_to_c(rule, function, address)
        elif function.writes_sp:
            self._use_kept_sp(rule, function, address, is_interrupted)
        elif not rule.size and not is_interrupted:
            self._use_kept_link(rule, address)
        elif below := self._abi.bytes_below_link(self._elf.read_at, address):
            _save(rule, ((self._arch.return_register, below - rule.size),))

    def _is_in_child(self, clone: GoFunction, address: int) -> bool:
        """Only the new thread gets past a second system call, which asks for its id."""
        return self._code_of(clone, address).count(self._abi.system_call) > 1

    def _inject(self, rule: GoRule) -> None:
        rule.is_signal_frame = True
        if self._abi.pushed_bytes:
            return
        if not rule.size:
            rule.ending = Outcome.UNKNOWN_REGISTER
        rule.size += _INJECTED_BYTES
        rule.return_register = self._arch.pc
        _save(rule, ((self._arch.pc, -rule.size), (self._arch.return_register, -_INJECTED_BYTES)))

    def _return_to_c(self, rule: GoRule, function: GoFunction, address: int) -> None:
        """Unlike Go, C has registers that outlast a call, and may find its frames by them."""
        passed = range(function.start, min(address, function.start + _MAX_ASSEMBLY_BYTES) + 1)
        has_called = any(self._arch.follows_call(self._elf.read_at, at) for at in passed[8:])
        if has_called and rule.size > self._abi.pushed_bytes:
            _save(rule, self._abi.saved_by_crosscall(self._code.version))
        elif not self._abi.pushed_bytes:
            _save(rule, ())

    def _use_kept_sp(
        self, rule: GoRule, function: GoFunction, address: int, is_interrupted: bool
    ) -> None:
        """As in calls to the vDSO, which run on the system stack."""
        code, sizes = self._code_of(function, address), function.frame_sizes()
        for instruction, register in self._abi.sp_keepers:
            if (position := code.find(instruction)) >= 0:
                size = sizes.at(function.start + position)
                if 0 <= size <= rule.size - self._abi.pushed_bytes:  # or else it is the epilogue
                    self._set_frame(rule, size)
                    rule.base, rule.switches_stacks = register, True
                return
        if not is_interrupted:
            rule.ending = Outcome.CANNOT_UNWIND

    def _use_kept_link(self, rule: GoRule, return_address: int) -> None:
        keeper = self._abi.link_keeper
        if keeper and keeper[0] in self._elf.read_at(return_address - 8, 4):
            rule.return_register = keeper[1]
        else:
            rule.ending = Outcome.UNKNOWN_REGISTER

    def _code_of(self, function: GoFunction, end: int) -> bytes:
        return self._elf.read_at(function.start, min(end - function.start, _MAX_ASSEMBLY_BYTES))


def go_method(elf: Elf, code: GoCode, arch: Arch) -> GoMethod | None:
    abi = GO_ABIS.get(arch.elf_machine)
    return GoMethod(elf, code, arch, abi) if abi else None


def _save(rule: Rule, slots: Slots) -> None:
    rule.saved = vec[i64]([number for slot in slots for number in slot])
