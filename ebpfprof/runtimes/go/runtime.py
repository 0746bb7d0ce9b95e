"""Go: the ways between a goroutine's stack and its thread's own, the system stack.

The `go` method has made each frame's rule. Where one switches stacks, the registers are put
where they were before the switch, and the rule then holds as for any other frame.
"""

# Compiled with mypyc.

from collections.abc import Callable
from functools import partial
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.go import GO_ABIS
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.events import SECTION_GOROUTINE, Sample
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import Mapping
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.go import unwind
from ebpfprof.runtimes.go.unwind import GoRule
from ebpfprof.runtimes.native_only import native_only
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule
from ebpfprof.unwind.runtime import Cursor, Runtime
from ebpfprof.unwind.sites import Site

# `struct goroutine` of bpf/records.h.
ADDRESS: Final = 0
STACK_LOW: Final = 8
STACK_HIGH: Final = 16
SAVED_SP: Final = 24
SAVED_PC: Final = 32
SAVED_LINK: Final = 40
SYSTEM_SP: Final = 48
RECORD_BYTES: Final = 56

_CGO_CALL_BYTES: Final = 80  # the most that asmcgocall takes of the system stack
_MAX_DISTANCE: Final = 1 << 40
_SWITCHES: Final = tuple(
    f"runtime.{name}" for name in ("systemstack", "morestack", "asmcgocall", "cgocallback")
)
_REMEDY: Final = "Go's own runtime/pprof shows whole stacks"
_ROOT: Final = ending_rule(Outcome.COMPLETE)
_UNREADABLE: Final = ending_rule(Outcome.RUNTIME_UNREADABLE)


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    tables = image.tables
    if tables is None:
        return None
    if tables.go is None:
        return native_only(partial(_may_be_go, image.path), tables.go_fault, _REMEDY)
    if tables.elf.machine not in GO_ABIS:
        cause = "Go's changes of stacks are followed only on x86_64 and arm64"
        return native_only(partial(_switches_stacks, image.path), cause, _REMEDY)
    arch = BY_ELF_MACHINE[tables.elf.machine]
    return partial(_attach, arch, _has_other_thread_locals(tables.elf))


def _may_be_go(path: str, site: Site) -> bool:
    """A cgo program's C has entries in .eh_frame, and its Go has none."""
    tables = site.image.tables if site.image and site.image.path == path else None
    if tables is None:
        return False
    try:
        return tables.eh_frame is None or tables.eh_frame.find(site.address) is None
    except (BadFileError, OSError):
        return True


def _switches_stacks(path: str, site: Site) -> bool:
    tables = site.image.tables if site.image and site.image.path == path else None
    code = tables.go if tables else None
    try:
        function = code.function_at(site.address) if code else None
        return bool(code and function and code.name_of(function.symbol) in _SWITCHES)
    except (BadFileError, OSError):
        return True


def _has_other_thread_locals(elf: Elf) -> bool:
    """They move Go's from where BPF expects it. A library has those of the whole process."""
    size = sum(section.size for section in elf.sections if section.name in (".tdata", ".tbss"))
    return size > GO_ABIS[elf.machine].thread_local_bytes or not elf.entry


def _attach(
    arch: Arch, is_displaced: bool, host: RuntimeContext, pid: int, mapping: Mapping
) -> Runtime:
    return Go(arch, is_displaced, host, pid)


class Go(Runtime):
    def __init__(self, arch: Arch, is_displaced: bool, host: RuntimeContext, pid: int) -> None:
        self._arch = arch
        self._is_displaced = is_displaced
        self._abi = GO_ABIS[arch.elf_machine]
        self._host = host
        self._pid = pid
        self._has_steered = False
        self._to_saved_pc = Rule("go")
        self._to_saved_pc.base, self._to_saved_pc.return_register = arch.sp, arch.pc
        self._to_saved_pc.switches_stacks = True
        # Of the walk at hand:
        self._record = b""
        self._system_sp: i64 = 0
        self._has_passed_scheduler = False

    def site_at(self, cursor: Cursor) -> Site | None:
        if cursor.callee is None:
            record = cursor.sample.section(SECTION_GOROUTINE)
            self._record = record if len(record) == RECORD_BYTES else b""
            self._system_sp = self._field(SYSTEM_SP)
            self._has_passed_scheduler = False
        if not cursor.sites.has_go:
            return None
        site = cursor.native_site()
        return site if isinstance(site.rule, GoRule) else None

    def rule_for(self, site: Site, cursor: Cursor) -> Rule:
        rule = site.rule
        if not isinstance(rule, GoRule) or rule.role < unwind.SCHEDULER:
            return rule
        if rule.role == unwind.SCHEDULER:
            self._has_passed_scheduler = True
            return rule
        if rule.role == unwind.CGO_CALL and not self._has_steered:
            self._steer(site, rule, cursor)
        if self._field(STACK_LOW) <= cursor.sp < self._field(STACK_HIGH):
            return self._from_goroutine(site, rule, cursor)
        if rule.role == unwind.GOGO and self._has_lost_link(site, rule, cursor):
            return self._resume(cursor, self._field(SAVED_SP))
        return self._from_system_stack(rule, cursor)

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        """Leaves out wrappers, as Go does. A probed one stays, whose sample has no weight."""
        kept, is_shown = frame_list.redraft(), sample.weight == 0
        for index in range(frame_list.count):
            rule = frame_list.site(index).rule
            is_wrapper = isinstance(rule, GoRule) and rule.is_wrapper
            if is_shown or not is_wrapper:
                kept.copy_from(frame_list, index, index + 1)
            is_shown = isinstance(rule, GoRule) and rule.role == unwind.PANIC
        return kept.frame_list(frame_list.outcome) if 0 < kept.count < frame_list.count else None

    def prefetch(self, sample: Sample) -> bool:
        """A replay needs no memory. A walk is of use only to tell BPF where the goroutine is."""
        return self.can_wait()

    def can_wait(self) -> bool:
        return self._has_steered or not self._is_displaced

    def _from_goroutine(self, site: Site, rule: GoRule, cursor: Cursor) -> Rule:
        if rule.role == unwind.CGO_CALLBACK:
            return self._to_c_caller(rule, cursor)
        if rule.role == unwind.GOGO:
            return self._resume(cursor, cursor.sp)
        if self._has_lost_link(site, rule, cursor):
            return self._resume(cursor, cursor.sp)
        return rule

    def _from_system_stack(self, rule: GoRule, cursor: Cursor) -> Rule:
        role, has_goroutine = rule.role, self._field(ADDRESS) != 0
        if role == unwind.CGO_CALL and not cursor.is_interrupted:
            return self._to_go_caller(rule, cursor)
        if role == unwind.MCALL and (self._record or not cursor.is_interrupted):
            return _ROOT  # the goroutine may by now be running elsewhere
        if not self._record:
            return _UNREADABLE
        if role == unwind.MORESTACK:
            is_alone = self._has_passed_scheduler or not has_goroutine
            return _ROOT if is_alone else self._resume(cursor, self._field(SAVED_SP))
        if role in (unwind.GOGO, unwind.CGO_CALLBACK):
            return rule
        # The other two are also called on the system stack, and then stay there.
        taken = _CGO_CALL_BYTES if role == unwind.CGO_CALL else 0
        if cursor.is_interrupted and not self._system_sp - taken <= cursor.sp <= self._system_sp:
            return rule if role == unwind.SYSTEMSTACK else _UNREADABLE
        return self._moved(rule, cursor, self._field(SAVED_SP))

    def _to_go_caller(self, rule: GoRule, cursor: Cursor) -> Rule:
        """Callbacks can move the goroutine's stack, so asmcgocall saves a depth, not an SP."""
        stack = cursor.stack
        if not stack.holds(cursor.sp + rule.goroutine_slot):
            return _UNREADABLE
        goroutine = stack.word(cursor.sp + rule.goroutine_slot)
        if not stack.holds(cursor.sp + rule.depth_slot):
            return _UNREADABLE
        saved = stack.word(cursor.sp + rule.depth_slot)
        if not goroutine:  # it was on the system stack already
            return self._moved(rule, cursor, saved)
        if goroutine != self._field(ADDRESS) or not 0 < saved < _MAX_DISTANCE:
            return _UNREADABLE
        return self._moved(rule, cursor, self._field(STACK_HIGH) - saved)

    def _to_c_caller(self, rule: GoRule, cursor: Cursor) -> Rule:
        """cgocallback has a frame on either stack. Its first says where an outer callback's is."""
        sp, stack = self._system_sp, cursor.stack
        slot = sp + self._abi.callback_slot
        self._system_sp = stack.word(slot) if stack.holds(slot) else 0
        return self._moved(rule, cursor, sp)

    def _has_lost_link(self, site: Site, rule: GoRule, cursor: Cursor) -> bool:
        """Without a frame to save it in, a call has overwritten the link register."""
        if rule.size or not cursor.is_interrupted:
            return not rule.size
        link = int(cursor.registers.values[self._arch.return_register])
        return rule.function_start <= link - int(cursor.pc) + site.address < rule.function_end

    def _moved(self, rule: Rule, cursor: Cursor, sp: i64) -> Rule:
        if sp <= 0:
            return _UNREADABLE
        cursor.registers.set(self._arch.sp, sp)
        return rule

    def _resume(self, cursor: Cursor, sp: i64) -> Rule:
        """At the place that the goroutine has saved."""
        cursor.registers.set(self._arch.pc, self._field(SAVED_PC))
        if keeper := self._abi.link_keeper:
            cursor.registers.set(keeper[1], self._field(SAVED_LINK))
        return self._moved(self._to_saved_pc, cursor, sp)

    def _field(self, offset: i64) -> i64:
        return read_i64_le(self._record, offset) if self._record else 0

    def _steer(self, site: Site, rule: GoRule, cursor: Cursor) -> None:
        """C code has no register for the goroutine. BPF tries the usual place, unless told."""
        self._has_steered = True
        elf = cursor.sites.image.elf
        place = elf and self._abi.thread_local(elf.read_at, rule.function_start, rule.function_end)
        if not place:
            return
        offset = place.offset
        if place.got_slot:
            load_bias = int(cursor.pc) - site.address & -4096
            offset = self._host.word(self._pid, place.got_slot + load_bias)
        # Even the usual one: the last program with this pid may have had another.
        if self._host.control and offset:
            self._host.control.set_goroutine_offset(self._pid, offset)
