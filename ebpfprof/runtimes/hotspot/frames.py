"""Names each frame in the code cache, and says how to leave it."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.runtimes.hotspot import interpreter
from ebpfprof.runtimes.hotspot.blobs import Compiled
from ebpfprof.runtimes.hotspot.callers import Callers
from ebpfprof.runtimes.hotspot.exits import (
    OUT_OF_CALL_STUB,
    R13,
    RBP,
    RBX,
    UNREADABLE,
    by_frame_pointer,
    leaving,
    register,
    returning_from,
    word,
)
from ebpfprof.runtimes.hotspot.interpreter import BYTECODE_SLOT, METHOD_SLOT, OUT_OF_FRAME, Stretch
from ebpfprof.runtimes.hotspot.places import FROZEN, UNKNOWN, Place, Places
from ebpfprof.runtimes.hotspot.vm import Vm
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Cursor
from ebpfprof.unwind.sites import Site

_INTERPRETER: Final = "Interpreter"
_MOUNT: Final = "jdk.internal.vm.Continuation.enterSpecial"
_MAX_NATIVE_ARGUMENT_BYTES: Final = 4096


class Frames:
    def __init__(self, vm: Vm, library_start: int, library_end: int) -> None:
        self.rule = UNREADABLE  # of the last frame
        self._vm = vm
        self._places = Places(vm)
        self._callers = Callers(vm, self._places, library_start, library_end)
        self._now = -1
        self._last_method: Site | None = None  # if the last frame was a whole one of a method

    def site_at(self, cursor: Cursor) -> Site:
        site = self._site_at(cursor)
        if site.gap is not None:
            cursor.mark(site.gap)
        return site

    def close(self) -> None:
        self._places.unlink()

    def _site_at(self, cursor: Cursor) -> Site:
        vm, pc = self._vm, int(cursor.pc)
        if cursor.sample.time != self._now:
            self._now = int(cursor.sample.time)
            self._places.turn_to(self._now)
        has_called_method = (
            self._last_method is not None
            and cursor.callee is self._last_method
            and not cursor.is_interrupted
        )
        self._last_method = None
        if vm.interpreter.start <= pc < vm.interpreter.end:
            if has_called_method:
                return self._interpreted(cursor)
            return self._in_interpreter(cursor, vm.interpreter.stretch_at(pc))
        if pc == vm.call_stub_return:
            self.rule = OUT_OF_CALL_STUB
            return self._places.plain_site("call_stub")
        place = self._places.at(pc, cursor.is_interrupted)
        if place is not None and place.is_deoptimised:
            place = self._callers.before_deoptimisation(cursor, place, int(cursor.sp))
        if place is None:
            return self._lost()
        if place.rule is None:
            return self._stub(cursor, place, has_called_method)
        return self._compiled(cursor, place, place.rule, has_called_method)

    def _compiled(self, cursor: Cursor, place: Place, rule: Rule, has_called_method: bool) -> Site:
        """If the frame does not fit the blob, that has come since the sample was taken."""
        vm, blob, sp = self._vm, place.blob, int(cursor.sp)
        is_wrapper = isinstance(blob, Compiled) and blob.is_wrapper
        if has_called_method and not (place.is_described or is_wrapper):
            return self._lost()
        slot = sp + place.depth
        fits = vm.code_low <= word(cursor, slot) < vm.code_high or _is_cut_off(cursor, slot)
        self.rule = rule if fits else UNREADABLE
        if cursor.is_interrupted and place.depth and vm.code_low <= word(cursor, sp) < vm.code_high:
            # The ways to an exception's handler and to a poll go on after the frame has gone.
            as_described = leaving(slot - 8) if len(rule.saved) > 2 else returning_from(slot)
            checked = self._callers.first_sound(cursor, [as_described, returning_from(sp)])
            self.rule = self.rule if checked is UNREADABLE else checked
        if self.rule is UNREADABLE:
            return self._lost()
        site = self._places.site_of(place)
        if not cursor.is_interrupted:
            self._last_method = site
        return site

    def _in_interpreter(self, cursor: Cursor, stretch: Stretch) -> Site:
        state = stretch.state
        if state == interpreter.WHOLE:
            return self._interpreted(cursor)
        self.rule = self._callers.first_sound(cursor, interpreter.ways_out(stretch, cursor))
        is_entering = cursor.is_interrupted and state < interpreter.LEFT
        method = self._vm.methods.at(register(cursor, RBX)) if is_entering else None
        if method is None:
            return self._places.plain_site(_INTERPRETER)
        return self._places.method_site(method, 0)

    def _interpreted(self, cursor: Cursor) -> Site:
        if not cursor.registers.has(RBP):
            self._recover_frame(cursor)
        frame = register(cursor, RBP)
        self.rule = OUT_OF_FRAME
        if not interpreter.is_frame(cursor, frame, int(cursor.sp)):
            if not _is_cut_off(cursor, frame + 8):
                self.rule = UNREADABLE
            return self._places.plain_site(_INTERPRETER)
        method = self._vm.methods.at(word(cursor, frame + METHOD_SLOT))
        if method is None:
            return self._places.plain_site(UNKNOWN)
        start, end = method.code_start, method.code_end
        bytecode, callee = word(cursor, frame + BYTECODE_SLOT), cursor.callee
        if start < end and not start <= bytecode <= end:
            return self._places.plain_site(UNKNOWN)
        if cursor.is_interrupted or callee is None or callee.location is None:
            running = register(cursor, R13)
            if start <= running < end:
                bytecode = running
        site = self._places.method_site(method, bytecode - start if start < end else 0)
        self._last_method = site
        return site

    def _recover_frame(self, cursor: Cursor) -> None:
        """Of a thread that was blocked already we know only the registers that have been saved."""
        vm, sp = self._vm, int(cursor.sp)
        for frame in range(sp, sp + _MAX_NATIVE_ARGUMENT_BYTES, 8):
            if (
                vm.code_low <= word(cursor, frame + 8) < vm.code_high
                and interpreter.is_frame(cursor, frame, sp)
                and vm.methods.at(word(cursor, frame + METHOD_SLOT)) is not None
            ):
                cursor.registers.set(RBP, frame)
                return

    def _stub(self, cursor: Cursor, place: Place, has_called_method: bool) -> Site:
        name, site = place.blob.name, self._places.site_of(place)
        if "continuation" in name and site.location is not None:
            # A virtual thread's older frames stay on the heap until it returns to them.
            self.rule = self._callers.of_continuation(cursor)
            inner = FROZEN if has_called_method else site.location.function.name
            return self._places.plain_site(inner, _MOUNT)
        if name.startswith("upcall_stub"):  # which any native code may call
            self.rule = by_frame_pointer(self._places.ahead(place))
        elif has_called_method:
            return self._lost()
        else:
            self.rule = self._callers.of_stub(cursor, place)
        return site

    def _lost(self) -> Site:
        self.rule = UNREADABLE
        return self._places.plain_site(UNKNOWN)


def _is_cut_off(cursor: Cursor, slot: int) -> bool:
    """If so, the step will say that the copy was too short."""
    return 0 < int(cursor.sample.cut_at) < slot + 8
