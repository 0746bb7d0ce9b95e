"""Unwinds across the switches between a goroutine's stack and its thread's system stack.

The `go` method makes each frame's rule. For a frame that switches stacks, the registers are first
restored to their values before the switch, and the rule then applies as for any other frame.
"""

# Compiled with mypyc.

from functools import partial
from struct import pack
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.events import SECTION_GOROUTINE, Sample
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.go import unwind
from ebpfprof.runtimes.go.abi import GO_ABIS
from ebpfprof.runtimes.go.functions import GoCode
from ebpfprof.runtimes.go.unwind import GoMethod, GoRule
from ebpfprof.runtimes.unsupported import attach_unsupported
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import Site

# Offsets in BPF's `struct goroutine`.
_ADDRESS: Final = 0
_STACK_LOW: Final = 8
_STACK_HIGH: Final = 16
_SAVED_SP: Final = 24
_SAVED_PC: Final = 32
_SAVED_LINK: Final = 40
_SYSTEM_SP: Final = 48
_RECORD_BYTES: Final = 56

_THREAD_LOCAL_PAGE: Final = 0  # GO_THREAD_LOCAL_PAGE in BPF
_CGO_CALL_BYTES: Final = 80  # the most that asmcgocall takes of the system stack
_MAX_DISTANCE: Final = 1 << 40
_STACK_SWITCHES: Final = tuple(
    f"runtime.{name}" for name in ("systemstack", "morestack", "asmcgocall", "cgocallback")
)
_REMEDY: Final = "Go's own runtime/pprof shows whole stacks"
_ROOT: Final = ending_rule(Outcome.COMPLETE)
_UNREADABLE: Final = ending_rule(Outcome.RUNTIME_UNREADABLE)


class GoFile(GoCode):
    """The `RuntimeTable` of a Go program."""

    def unwind_method(self, arch: Arch) -> GoMethod | None:
        is_supported = arch.elf_machine == self.elf.machine and arch.elf_machine in GO_ABIS
        return GoMethod(self, arch) if is_supported else None


def read_table(elf: Elf) -> GoFile | None:
    try:
        return GoFile(elf)
    except BadFileError:
        return None  # `detect` reads it again, to report the reason


def detect(image: Image, warn: Warn) -> Attach | None:
    tables = image.tables
    if tables is None:
        return None
    if tables.runtime_table is None:
        try:
            GoCode(tables.elf)
        except BadFileError as error:
            return attach_unsupported(partial(_may_be_go, image.path), str(error), _REMEDY)
    if tables.elf.machine not in GO_ABIS:
        cause = "Go's changes of stacks are followed only on x86_64 and arm64"
        return attach_unsupported(partial(_switches_stacks, image.path), cause, _REMEDY)
    arch, has_other_tls = BY_ELF_MACHINE[tables.elf.machine], _has_other_thread_locals(tables.elf)
    return lambda context, space, mapping: GoRuntime(context, space.pid, arch, has_other_tls)


def _may_be_go(path: str, site: Site) -> bool:
    """In a cgo program, only the C code has entries in .eh_frame."""
    tables = site.image.tables if site.image and site.image.path == path else None
    if tables is None:
        return False
    try:
        return tables.eh_frame is None or tables.eh_frame.find(site.address) is None
    except (BadFileError, OSError):
        return True


def _switches_stacks(path: str, site: Site) -> bool:
    tables = site.image.tables if site.image and site.image.path == path else None
    table = tables.runtime_table if tables else None
    try:
        return isinstance(table, GoFile) and table.name_at(site.address) in _STACK_SWITCHES
    except (BadFileError, OSError):
        return True


def _has_other_thread_locals(elf: Elf) -> bool:
    """If so, Go's is not at the offset that BPF assumes. In a shared library it never is."""
    size = sum(section.size for section in elf.sections if section.name in (".tdata", ".tbss"))
    return size > GO_ABIS[elf.machine].thread_local_bytes or not elf.entry


class _RemovedFrames:
    def __init__(self) -> None:
        self.depths: list[int] = []  # ascending


class GoRuntime(Runtime):
    def __init__(self, context: RuntimeContext, pid: int, arch: Arch, has_other_tls: bool) -> None:
        self._arch = arch
        self._has_other_tls = has_other_tls
        self._abi = GO_ABIS[arch.elf_machine]
        self._context = context
        self._pid = pid
        self._has_configured_bpf = False
        self._to_saved_pc = Rule("go")
        self._to_saved_pc.base, self._to_saved_pc.return_register = arch.sp, arch.pc
        self._to_saved_pc.switches_stacks = True
        # For the current sample:
        self._record = b""
        self._system_sp: i64 = 0
        self._has_passed_scheduler = False

    def site_at(self, cursor: FrameCursor) -> Site | None:
        if cursor.callee is None:
            record = cursor.sample.section(SECTION_GOROUTINE)
            self._record = record if len(record) == _RECORD_BYTES else b""
            self._system_sp = self._field(_SYSTEM_SP)
            self._has_passed_scheduler = False
        if not cursor.sites.has_runtime_method:
            return None
        site = cursor.native_site()
        return site if isinstance(site.rule, GoRule) else None

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        rule = site.rule
        if not isinstance(rule, GoRule) or rule.role < unwind.SCHEDULER:
            return rule
        if rule.role == unwind.SCHEDULER:
            self._has_passed_scheduler = True
            return rule
        if rule.role == unwind.CGO_CALL and not self._has_configured_bpf:
            self._configure_bpf(site, rule, cursor)
        if self._field(_STACK_LOW) <= cursor.sp < self._field(_STACK_HIGH):
            return self._from_goroutine(site, rule, cursor)
        if rule.role == unwind.GOGO and self._has_lost_link(site, rule, cursor):
            return self._resume(cursor, self._field(_SAVED_SP))
        return self._from_system_stack(rule, cursor)

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        """Removes wrappers, as Go does. The leaf stays in a probe's sample (of weight 0)."""
        if not frame_list.has(_is_wrapper):
            return None
        # Whether a wrapper is shown depends on its callee, so that must be unchanged too.
        notes, outer = frame_list.notes, max(frame_list.depth_edited - 1, 0)
        if not isinstance(notes, _RemovedFrames):
            notes, outer = _RemovedFrames(), 0
        removed = notes.depths
        while removed and removed[-1] >= outer:
            removed.pop()
        outer_removed, inner = len(removed), frame_list.count - outer
        kept = frame_list.new_builder(notes)
        start: i64 = 0
        for index in range(inner):
            if _is_wrapper(frame_list.site(index)) and not _is_shown(sample, frame_list, index):
                kept.copy_from(frame_list, start, index)
                removed.insert(outer_removed, frame_list.count - 1 - index)
                start = index + 1
        kept.copy_from(frame_list, start, inner)
        shown = kept.frame_list(frame_list.outcome, outer - outer_removed)
        return shown if removed and shown.count else None

    def prefetch(self, sample: Sample) -> bool:
        """A replay needs no memory. Unwinding is needed only until BPF is configured."""
        return self.can_wait()

    def can_wait(self) -> bool:
        return self._has_configured_bpf or not self._has_other_tls

    def _from_goroutine(self, site: Site, rule: GoRule, cursor: FrameCursor) -> Rule:
        if rule.role == unwind.CGO_CALLBACK:
            return self._to_c_caller(rule, cursor)
        if rule.role == unwind.GOGO or self._has_lost_link(site, rule, cursor):
            return self._resume(cursor, cursor.sp)
        return rule

    def _from_system_stack(self, rule: GoRule, cursor: FrameCursor) -> Rule:
        role, has_goroutine = rule.role, self._field(_ADDRESS) != 0
        if role == unwind.CGO_CALL and not cursor.is_interrupted:
            return self._to_go_caller(rule, cursor)
        if role == unwind.MCALL and (self._record or not cursor.is_interrupted):
            return _ROOT  # the goroutine may by now be running elsewhere
        if not self._record:
            return _UNREADABLE
        if role == unwind.MORESTACK:
            is_root = self._has_passed_scheduler or not has_goroutine
            return _ROOT if is_root else self._resume(cursor, self._field(_SAVED_SP))
        if role in (unwind.GOGO, unwind.CGO_CALLBACK):
            return rule
        # The other two are also called on the system stack, and then stay there.
        taken = _CGO_CALL_BYTES if role == unwind.CGO_CALL else 0
        if cursor.is_interrupted and not self._system_sp - taken <= cursor.sp <= self._system_sp:
            return rule if role == unwind.SYSTEMSTACK else _UNREADABLE
        return self._with_sp(rule, cursor, self._field(_SAVED_SP))

    def _to_go_caller(self, rule: GoRule, cursor: FrameCursor) -> Rule:
        """Callbacks can move the goroutine's stack, so asmcgocall saves a depth, not an SP."""
        stack = cursor.stack
        if not stack.has_word(cursor.sp + rule.goroutine_slot):
            return _UNREADABLE
        goroutine = stack.word(cursor.sp + rule.goroutine_slot)
        if not stack.has_word(cursor.sp + rule.depth_slot):
            return _UNREADABLE
        saved = stack.word(cursor.sp + rule.depth_slot)
        if not goroutine:  # it was on the system stack already
            return self._with_sp(rule, cursor, saved)
        if goroutine != self._field(_ADDRESS) or not 0 < saved < _MAX_DISTANCE:
            return _UNREADABLE
        return self._with_sp(rule, cursor, self._field(_STACK_HIGH) - saved)

    def _to_c_caller(self, rule: GoRule, cursor: FrameCursor) -> Rule:
        """cgocallback has a frame on each stack. The system one links to an outer callback's."""
        sp, stack = self._system_sp, cursor.stack
        slot = sp + self._abi.callback_slot
        self._system_sp = stack.word(slot) if stack.has_word(slot) else 0
        return self._with_sp(rule, cursor, sp)

    def _has_lost_link(self, site: Site, rule: GoRule, cursor: FrameCursor) -> bool:
        """Whether a function without a frame has overwritten the link register by a call."""
        if rule.size or not cursor.is_interrupted:
            return not rule.size
        link = int(cursor.registers.values[self._arch.return_register])
        return rule.function_start <= link - int(cursor.pc) + site.address < rule.function_end

    def _with_sp(self, rule: Rule, cursor: FrameCursor, sp: i64) -> Rule:
        if sp <= 0:
            return _UNREADABLE
        cursor.registers.set(self._arch.sp, sp)
        return rule

    def _resume(self, cursor: FrameCursor, sp: i64) -> Rule:
        """Continues at the PC that the goroutine has saved."""
        cursor.registers.set(self._arch.pc, self._field(_SAVED_PC))
        if save := self._abi.link_save:
            cursor.registers.set(save[1], self._field(_SAVED_LINK))
        return self._with_sp(self._to_saved_pc, cursor, sp)

    def _field(self, offset: i64) -> i64:
        return read_i64_le(self._record, offset) if self._record else i64(0)

    def _configure_bpf(self, site: Site, rule: GoRule, cursor: FrameCursor) -> None:
        """Gives BPF the goroutine's thread-local offset. C code has no register for it."""
        self._has_configured_bpf = True
        elf, start, end = cursor.sites.image.elf, rule.function_start, rule.function_end
        location = elf and self._abi.thread_local(elf.read_at, start, end)
        if not location:
            return
        offset = location.offset
        if location.got_slot:
            load_bias = int(cursor.pc) - site.address & -4096
            offset = self._context.read_word(self._pid, location.got_slot + load_bias)
        # Even the default is written: an earlier program with this pid may have had another.
        if self._context.control and offset:
            key = pack("=QQ", self._pid, _THREAD_LOCAL_PAGE)
            self._context.control.update_map("stack_tops", key, pack("=Q", offset % (1 << 64)))


def _is_wrapper(site: Site) -> bool:
    rule = site.rule
    return isinstance(rule, GoRule) and rule.is_wrapper


def _is_shown(sample: Sample, frame_list: FrameList, wrapper: i64) -> bool:
    if wrapper == 0:
        return sample.weight == 0
    callee = frame_list.site(wrapper - 1).rule
    return isinstance(callee, GoRule) and callee.role == unwind.PANIC
