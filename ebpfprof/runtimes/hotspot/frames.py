"""Finds the site and the unwind rule of each frame in the code cache."""

# Compiled with mypyc.

from collections.abc import Iterable, Iterator
from typing import Final

from ebpfprof.native import i64
from ebpfprof.runtimes.hotspot.code_cache import CodeBlob, Nmethod
from ebpfprof.runtimes.hotspot.cpu import COMPLETE, LEAVING, InterpreterRange
from ebpfprof.runtimes.hotspot.interpreter import MAX_EXTENSION_BYTES, METHOD_SLOT
from ebpfprof.runtimes.hotspot.pc_cache import FROZEN, UNKNOWN, PcCache, PcInfo
from ebpfprof.runtimes.hotspot.rules import (
    UNREADABLE,
    CallerGuess,
    register,
    via_frame_pointer,
    via_return_slot,
    word,
)
from ebpfprof.runtimes.hotspot.vm import Vm
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

_INTERPRETER: Final = "Interpreter"
_CONTINUATION_ENTER: Final = "jdk.internal.vm.Continuation.enterSpecial"
_MAX_NATIVE_ARGUMENT_BYTES: Final = 4096
_MAX_STUB_BYTES: Final = 4096  # with every vector register saved
_MAX_THAWED_BYTES: Final = 1 << 16
_CONTINUATION_RUN: Final = "jdk.internal.vm.Continuation.run"


class FrameResolver:
    def __init__(self, vm: Vm) -> None:
        self.rule = UNREADABLE  # of the last frame
        self.vm = vm
        self._cpu = vm.cpu
        self._pcs = PcCache(vm)
        self._callers = _CallerFinder(vm, self._pcs)
        self._now = -1
        self._valid_until: i64 = 0  # of all that is cached about the JVM
        self._last_method: Site | None = None  # if the last frame was a method's complete frame

    def site_at(self, cursor: FrameCursor) -> Site:
        site = self._site_at(cursor)
        if site.missing is not None:
            cursor.mark(site.missing)
        return site

    def close(self) -> None:
        self._pcs.unlink()

    def _site_at(self, cursor: FrameCursor) -> Site:
        vm, pc = self.vm, int(cursor.pc)
        if cursor.sample.time != self._now:
            self._now = int(cursor.sample.time)
            self._valid_until = vm.begin_sample(self._now)
            self._pcs.begin_sample(self._now)
        has_called_method = (
            self._last_method is not None
            and cursor.callee is self._last_method
            and not cursor.is_interrupted
        )
        self._last_method = None
        if vm.interpreter.contains(pc):
            if has_called_method:
                return self._interpreted(cursor)
            return self._in_interpreter(cursor, vm.interpreter.range_at(pc))
        if pc == vm.call_stub_return:
            self.rule, cursor.repeatable_until = self._cpu.call_stub_rule, self._valid_until
            return self._pcs.plain_site("call_stub")
        info = self._pcs.at(pc, cursor.is_interrupted)
        if info is not None and info.is_deoptimised:
            info = self._callers.before_deoptimisation(cursor, info, int(cursor.sp))
        if info is None:
            return self._unknown()
        if info.rule is None:
            return self._stub(cursor, info, has_called_method)
        return self._compiled(cursor, info, info.rule, has_called_method)

    def _compiled(
        self, cursor: FrameCursor, info: PcInfo, rule: Rule, has_called_method: bool
    ) -> Site:
        """If the frame does not fit the blob, the blob is newer than the sample."""
        vm, sp = self.vm, int(cursor.sp)
        if has_called_method and not (info.is_described or info.is_in_wrapper):
            return self._unknown()
        cpu, slot = self._cpu, sp + info.depth
        found = word(cursor, slot) if rule.return_slot else register(cursor, cpu.return_register)
        self.rule = rule if vm.has_code_at(found) or _is_cut_off(cursor, slot) else UNREADABLE
        if cursor.is_interrupted and rule.return_slot and info.depth:
            # The paths to an exception handler and to a poll run after the frame is popped.
            other = cpu.return_address_on_entry(cursor)
            if other != found and vm.has_code_at(other):
                has_record = rule.frame_pointer_slot != 0
                as_described = via_frame_pointer(slot - 8) if has_record else via_return_slot(slot)
                checked = self._callers.first_valid(cursor, [as_described, cpu.caller_on_entry(sp)])
                self.rule = self.rule if checked is UNREADABLE else checked
        if self.rule is UNREADABLE:
            return self._unknown()
        site = self._pcs.site_of(info)
        if not cursor.is_interrupted:
            self._last_method = site
        if (info.is_described or info.is_in_wrapper) and info.pc == cursor.pc:
            cursor.repeatable_until = self._valid_until
        return site

    def _in_interpreter(self, cursor: FrameCursor, code_range: InterpreterRange) -> Site:
        state = code_range.state
        if state == COMPLETE:
            return self._interpreted(cursor)
        self.rule = self._callers.first_valid(
            cursor, self.vm.interpreter.caller_guesses(code_range, cursor)
        )
        is_entering = cursor.is_interrupted and state < LEAVING
        method = (
            self.vm.methods.at(register(cursor, self._cpu.method_register)) if is_entering else None
        )
        if method is None:
            return self._pcs.plain_site(_INTERPRETER)
        return self._pcs.method_site(method, 0)

    def _interpreted(self, cursor: FrameCursor) -> Site:
        is_repeatable = cursor.registers.has(self._cpu.frame_pointer)
        if not is_repeatable:
            self._recover_frame(cursor)
        frame = register(cursor, self._cpu.frame_pointer)
        interpreter = self.vm.interpreter
        self.rule = interpreter.rule_at(cursor, frame)
        if not interpreter.is_frame(cursor, frame, int(cursor.sp)):
            if not _is_cut_off(cursor, frame + 8):
                self.rule = UNREADABLE
            return self._pcs.plain_site(_INTERPRETER)
        method = self.vm.methods.at(word(cursor, frame + METHOD_SLOT))
        if method is None:
            return self._pcs.plain_site(UNKNOWN)
        start, end = method.code_start, method.code_end
        bytecode, callee = word(cursor, frame + interpreter.bytecode_slot), cursor.callee
        if self.vm.may_save_indexes and bytecode < end - start:
            bytecode += start
        if start < end and not start <= bytecode <= end:
            return self._pcs.plain_site(UNKNOWN)
        if cursor.is_interrupted or callee is None or callee.location is None:
            running, is_repeatable = (
                register(cursor, self._cpu.bytecode_register),
                is_repeatable and start >= end,
            )
            if start <= running < end:
                bytecode = running
        site = self._pcs.method_site(method, bytecode - start if start < end else 0)
        self._last_method = site
        cursor.repeatable_until = self._valid_until if is_repeatable else i64(0)
        return site

    def _recover_frame(self, cursor: FrameCursor) -> None:
        """Searches the stack for FP, which is unknown in a thread that was already blocked."""
        vm, sp = self.vm, int(cursor.sp)
        for frame in range(sp, sp + _MAX_NATIVE_ARGUMENT_BYTES, 8):
            if (
                vm.has_code_at(word(cursor, frame + 8))
                and vm.interpreter.is_frame(cursor, frame, sp)
                and vm.methods.at(word(cursor, frame + METHOD_SLOT)) is not None
            ):
                cursor.registers.set(self._cpu.frame_pointer, frame)
                return

    def _stub(self, cursor: FrameCursor, info: PcInfo, has_called_method: bool) -> Site:
        name, site = info.blob.name, self._pcs.site_of(info)
        if "continuation" in name and site.location is not None:
            # A virtual thread's older frames stay on the heap until it returns to them.
            self.rule = self._callers.of_continuation(cursor)
            inner = FROZEN if has_called_method else site.location.function.name
            return self._pcs.plain_site(inner, _CONTINUATION_ENTER)
        if name.startswith("upcall_stub"):  # which any native code may call
            self.rule = self._cpu.upcall_stub_rule(self._pcs.ahead(info))
        elif has_called_method:
            return self._unknown()
        else:
            self.rule = self._callers.of_stub(cursor, info)
        return site

    def _unknown(self) -> Site:
        self.rule = UNREADABLE
        return self._pcs.plain_site(UNKNOWN)


class _CallerFinder:
    """Finds the caller of code that no record describes: stubs, adapters and incomplete frames.

    It tries each possible position, and accepts one whose return address has a valid frame.
    """

    def __init__(self, vm: Vm, pcs: PcCache) -> None:
        self._vm = vm
        self._cpu = vm.cpu
        self._pcs = pcs

    def first_valid(
        self, cursor: FrameCursor, guesses: Iterable[CallerGuess], callee: CodeBlob | None = None
    ) -> Rule:
        """Given a `callee`, only a call of that blob is accepted."""
        for guess in guesses:
            if self._is_valid(cursor, guess, callee):
                return self._cpu.rule_of(guess, cursor)
        return UNREADABLE

    def of_stub(self, cursor: FrameCursor, info: PcInfo) -> Rule:
        blob = info.blob
        sp, frame = int(cursor.sp), register(cursor, self._cpu.frame_pointer)
        on_top, by_size = (
            self._cpu.caller_on_entry(sp),
            via_frame_pointer(sp + blob.frame_bytes - 16),
        )
        if "adapters" in blob.name:
            return self.first_valid(
                cursor, [self._cpu.adapter_caller(self._pcs.ahead(info), cursor)]
            )
        if blob.name.startswith("jni_fast_Get"):  # any native code may call these leaves
            return self._cpu.rule_of(on_top, cursor)
        if self._is_leaf_called_by_library(cursor, info):
            return self._cpu.rule_of(on_top, cursor)
        if blob.frame_bytes and not cursor.is_interrupted:
            rule = self.first_valid(cursor, [by_size])
            if rule is not UNREADABLE:
                return rule
        # A frame contains stale return addresses, but few of them follow a call of this stub.
        rule = self.first_valid(
            cursor, [via_frame_pointer(frame), on_top, via_frame_pointer(sp)], blob
        )
        if rule is UNREADABLE:  # it was jumped to, or its call has been patched since
            guesses = [by_size, on_top] if blob.frame_bytes else [on_top, via_return_slot(sp + 8)]
            # Until the stub has set FP, FP may belong to a distant interpreted frame.
            if frame + 16 <= sp + blob.frame_bytes and not self._vm.interpreter.is_frame(
                cursor, frame, sp
            ):
                guesses.insert(0, via_frame_pointer(frame))
            if blob.name == "ExceptionBlob":
                guesses.append(
                    CallerGuess(sp, 0, self._cpu.exception_register)
                )  # the PC where the exception continues
            rule = self.first_valid(cursor, guesses)
        if rule is UNREADABLE:
            rule = self.first_valid(cursor, self._slots_with_code(cursor, _MAX_STUB_BYTES), blob)
        return rule

    def of_continuation(self, cursor: FrameCursor) -> Rule:
        """Searches for the frame that mounted a virtual thread, whose SP is not on the stack."""
        for guess in self._slots_with_code(cursor, _MAX_THAWED_BYTES):
            guess.fp_slot = guess.return_slot - 8
            if (
                self._is_valid(cursor, guess, None)
                and self._name_of_caller(cursor, guess) == _CONTINUATION_RUN
            ):
                return self._cpu.rule_of(guess, cursor)
        return UNREADABLE

    def _is_leaf_called_by_library(self, cursor: FrameCursor, info: PcInfo) -> bool:
        """FP is then the caller's own, and following it would leave that caller out."""
        cpu = self._cpu
        return (
            cursor.is_interrupted
            and self._vm.has_library_at(cpu.return_address_on_entry(cursor))
            and cpu.depth_from_code_ahead(self._pcs.ahead(info), 0) == cpu.no_frame
        )

    def _slots_with_code(self, cursor: FrameCursor, reach: int) -> Iterator[CallerGuess]:
        vm, sp = self._vm, int(cursor.sp)
        for slot in range(sp, sp + reach, 8):
            if vm.has_code_at(word(cursor, slot)):
                yield via_return_slot(slot)

    def _name_of_caller(self, cursor: FrameCursor, guess: CallerGuess) -> str:
        pc = guess.return_address(cursor)
        if self._vm.interpreter.contains(pc):
            method = self._vm.methods.at(word(cursor, word(cursor, guess.fp_slot) + METHOD_SLOT))
            return "" if method is None else method.function.name
        info = self._return_to(cursor, pc, guess.callers_sp)
        site = None if info is None else self._pcs.site_of(info)
        return site.location.innermost().name if site and site.location else ""

    def _is_valid(self, cursor: FrameCursor, guess: CallerGuess, callee: CodeBlob | None) -> bool:
        vm, pc, sp = self._vm, guess.return_address(cursor), guess.callers_sp
        if not 0 <= sp - int(cursor.sp) < MAX_EXTENSION_BYTES:
            return False
        if not vm.has_code_at(pc):
            return callee is not None and vm.has_library_at(pc)
        if pc == vm.call_stub_return:
            frame = (
                word(cursor, guess.fp_slot)
                if guess.fp_slot
                else register(cursor, self._cpu.frame_pointer)
            )
            return callee is None and frame > sp and vm.has_library_at(word(cursor, frame + 8))
        if vm.interpreter.contains(pc):
            before = vm.interpreter.code_before(pc, self._cpu.call_bytes)
            is_its_call = callee is None or callee.contains(self._cpu.call_target(before, pc))
            return is_its_call and self._finds_interpreted_frame(cursor, guess)
        info = self._return_to(cursor, pc, sp)
        if info is None:
            return False
        if callee is not None or not info.is_described:
            target = self._pcs.call_target(info)
            if target < 0 or (callee is not None and not callee.contains(target)):
                return False
        if not isinstance(info.blob, Nmethod):
            return True
        is_aligned = sp % 16 == 0 or not info.is_described
        return is_aligned and vm.has_code_at(word(cursor, sp + info.depth))

    def _finds_interpreted_frame(self, cursor: FrameCursor, guess: CallerGuess) -> bool:
        """Also sets the guess's `fp_slot`, if FP turns out to have been pushed."""
        interpreter, sp = self._vm.interpreter, guess.callers_sp
        if guess.fp_slot:
            return interpreter.is_frame(cursor, word(cursor, guess.fp_slot), sp)
        if interpreter.is_frame(cursor, register(cursor, self._cpu.frame_pointer), sp):
            return True
        guess.fp_slot = guess.return_slot - 8
        is_pushed = guess.fp_slot >= int(cursor.sp)
        return is_pushed and interpreter.is_frame(cursor, word(cursor, guess.fp_slot), sp)

    def _return_to(self, cursor: FrameCursor, pc: int, sp: int) -> PcInfo | None:
        info = self._pcs.at(pc, False)
        if info is not None and info.is_deoptimised:
            return self.before_deoptimisation(cursor, info, sp)
        return info

    def before_deoptimisation(self, cursor: FrameCursor, handler: PcInfo, sp: int) -> PcInfo | None:
        """The real return address, which the JVM has saved in the frame."""
        blob = handler.blob
        pc = word(cursor, sp + blob.original_pc) if isinstance(blob, Nmethod) else 0
        info = self._pcs.at(pc, False) if blob.contains(pc) else None
        return info if info is not None and info.is_described else None


def _is_cut_off(cursor: FrameCursor, slot: int) -> bool:
    """If so, applying the rule will report that the stack copy was too short."""
    return 0 < int(cursor.sample.cut_at) < slot + 8
