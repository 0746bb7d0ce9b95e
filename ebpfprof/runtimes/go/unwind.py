"""The `go` unwind method, which makes rules from the frame sizes in Go's function table.

In a function that switches stacks, the caller's location depends on the sample. Its rule has a
role, which `GoRuntime.rule_for` acts on.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, vec
from ebpfprof.runtimes.go.abi import GO_ABIS, Slots
from ebpfprof.runtimes.go.functions import GoCode, GoFunction
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule

# The roles of a rule.
PLAIN: Final = 0
PANIC: Final = 1  # Go shows a wrapper that calls one of these
SCHEDULER: Final = 2  # has released the goroutine that called it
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
_SIGRETURN: Final = "runtime.sigreturn"
_SPECIAL_NAMES: Final = frozenset({*_ROLES, *_INJECTED, "runtime.clone", "crosscall2"})
_INJECTED_BYTES: Final = 16  # the handler pushes the link register, on CPUs that have one
_MAX_FRAME_BYTES: Final = 1 << 31
_MAX_ASSEMBLY_BYTES: Final = 1024  # of the functions whose code is read


class GoRule(Rule):
    def __init__(self, role: i64) -> None:
        super().__init__("go")
        self.role = role
        self.is_wrapper = False  # and only wrappers are inlined here
        # For the roles that switch stacks:
        self.function_start = 0
        self.function_end = 0
        self.goroutine_slot: i64 = 0  # for CGO_CALL
        self.depth_slot: i64 = 0

    def shape(self) -> tuple[object, ...]:
        """Identifies the rule only if its role does not switch stacks."""
        return self.role, self.is_wrapper, super().shape()


class GoMethod:
    """Addresses are link addresses. May raise BadFileError."""

    name = "go"

    def __init__(self, code: GoCode, arch: Arch) -> None:
        self._elf = code.elf
        self._code = code
        self._arch = arch
        self._abi = GO_ABIS[arch.elf_machine]
        self._shapes: dict[tuple[object, ...], GoRule] = {}  # a few hundred serve all sites
        self._by_frame_size: IntMap[Rule] = IntMap()  # of the ordinary rules
        self._is_pushed = self._abi.pushed_bytes > 0

    def rule_at(self, address: int, is_interrupted: bool) -> Rule | None:
        """None outside Go code, and in the signal trampoline, which other methods handle."""
        inside = address if is_interrupted else address - 1
        function = self._code.function_at(inside)
        if function is None:
            return None
        size = function.frame_sizes().at(inside)
        if not self._is_ordinary(function, address, size):
            return self._make_rule(function, address, is_interrupted)
        rule = self._by_frame_size.get(size)
        if rule is None and (rule := self._make_rule(function, address, is_interrupted)):
            self._by_frame_size.put(size, rule)
        return rule

    def covers(self, pc: int) -> bool:
        return self._code.covers(pc)

    def follows_clone(self, pc: int) -> bool:
        call = self._abi.system_call
        is_clone = self._code.name_at(pc) == "runtime.clone"
        return is_clone and self._elf.read_at(pc - len(call), len(call)) == call

    def _is_ordinary(self, function: GoFunction, address: int, size: int) -> bool:
        """Whether the rule depends only on the frame's size."""
        if function.symbol.is_wrapper or function.is_top_frame or function.writes_sp:
            return False
        name = self._code.name_of(function.symbol)
        if name in _SPECIAL_NAMES or name.startswith(_SIGRETURN):
            return False
        if not (0 <= size < _MAX_FRAME_BYTES and function.frame_sizes().covers(address)):
            return False
        return self._is_pushed or (
            size > 0 and not self._abi.bytes_below_link(self._elf.read_at, address)
        )

    def _make_rule(self, function: GoFunction, address: int, is_interrupted: bool) -> Rule | None:
        inside = address if is_interrupted else address - 1
        name = self._code.name_of(function.symbol)
        is_at_end = not function.frame_sizes().covers(address)
        if name.startswith(_SIGRETURN):
            return None
        if is_at_end and self._arch.patterns.trampoline(self._elf.read_at, address) is not None:
            return None
        rule = GoRule(_ROLES.get(name, PLAIN))
        if rule.role >= SYSTEMSTACK:
            rule.function_start, rule.function_end = function.start, function.end
        rule.base, rule.return_register = self._arch.sp, self._arch.return_register
        if function.symbol.is_wrapper:
            rule.role = PLAIN  # an ABI wrapper has the same name as its callee
            rule.is_wrapper = all(symbol.is_wrapper for symbol, _ in function.calls_at(inside))
        size = function.frame_sizes().at(inside)
        if function.is_top_frame and name != "runtime.sigtramp":
            rule.ending = Outcome.COMPLETE
        elif not -self._abi.pushed_bytes <= size < _MAX_FRAME_BYTES:
            rule.ending = Outcome.CORRUPT_TABLE
        else:
            self._set_frame(rule, size)
            if not function.symbol.is_wrapper:
                self._apply_special_cases(rule, function, name, address, is_interrupted)
        return rule if rule.role >= SYSTEMSTACK else self._shapes.setdefault(rule.shape(), rule)

    def _set_frame(self, rule: GoRule, size: int) -> None:
        """With a link register, a function that has a frame saves it at the bottom."""
        pushed, link = self._abi.pushed_bytes, self._arch.return_register
        rule.size = size + pushed
        if size < 0:
            rule.return_register = self._abi.vfork_return_register
        elif rule.size:
            _set_saved(rule, ((link, -(pushed or size)),))

    def _apply_special_cases(
        self, rule: GoRule, function: GoFunction, name: str, address: int, is_interrupted: bool
    ) -> None:
        if rule.role >= SYSTEMSTACK:
            rule.switches_stacks = True
            slots = self._abi.cgo_call_slots(self._code_of(function, function.end))
            rule.goroutine_slot, rule.depth_slot = slots
        elif name in _INJECTED:
            self._describe_injected_call(rule)
        elif name == "runtime.clone" and self._is_in_child(function, address):
            rule.ending = Outcome.COMPLETE
        elif name == "crosscall2":
            self._return_to_c(rule, function, address)
        elif function.writes_sp:
            self._use_saved_sp(rule, function, address, is_interrupted)
        elif not rule.size and not is_interrupted:
            self._use_saved_link(rule, address)
        elif below := self._abi.bytes_below_link(self._elf.read_at, address):
            _set_saved(rule, ((self._arch.return_register, below - rule.size),))

    def _is_in_child(self, clone: GoFunction, address: int) -> bool:
        """Only the new thread gets past a second system call, which asks for its id."""
        return self._code_of(clone, address).count(self._abi.system_call) > 1

    def _describe_injected_call(self, rule: GoRule) -> None:
        rule.is_signal_frame = True
        if self._abi.pushed_bytes:
            return
        if not rule.size:
            rule.ending = Outcome.UNKNOWN_REGISTER
        rule.size += _INJECTED_BYTES
        rule.return_register = self._arch.pc
        _set_saved(
            rule, ((self._arch.pc, -rule.size), (self._arch.return_register, -_INJECTED_BYTES))
        )

    def _return_to_c(self, rule: GoRule, function: GoFunction, address: int) -> None:
        """Unlike Go, C has callee-saved registers, which its unwind rules may need."""
        passed = range(function.start, min(address, function.start + _MAX_ASSEMBLY_BYTES) + 1)
        has_called = any(self._arch.follows_call(self._elf.read_at, at) for at in passed[8:])
        if has_called and rule.size > self._abi.pushed_bytes:
            _set_saved(rule, self._abi.saved_by_crosscall(self._code.version))
        elif not self._abi.pushed_bytes:
            _set_saved(rule, ())

    def _use_saved_sp(
        self, rule: GoRule, function: GoFunction, address: int, is_interrupted: bool
    ) -> None:
        """For functions such as the callers of the vDSO, which move SP to the system stack."""
        code, sizes = self._code_of(function, address), function.frame_sizes()
        for instruction, register in self._abi.sp_saves:
            if (position := code.find(instruction)) >= 0:
                size = sizes.at(function.start + position)
                if 0 <= size <= rule.size - self._abi.pushed_bytes:  # otherwise in the epilogue
                    self._set_frame(rule, size)
                    rule.base, rule.switches_stacks = register, True
                return
        if not is_interrupted:
            rule.ending = Outcome.CANNOT_UNWIND

    def _use_saved_link(self, rule: GoRule, return_address: int) -> None:
        save = self._abi.link_save
        if save and save[0] in self._elf.read_at(return_address - 8, 4):
            rule.return_register = save[1]
        else:
            rule.ending = Outcome.UNKNOWN_REGISTER

    def _code_of(self, function: GoFunction, end: int) -> bytes:
        return self._elf.read_at(function.start, min(end - function.start, _MAX_ASSEMBLY_BYTES))


def _set_saved(rule: Rule, slots: Slots) -> None:
    rule.saved = vec[i64]([number for slot in slots for number in slot])
