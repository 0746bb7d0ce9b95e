"""Names each frame in the code cache, and says how to leave it."""

# Compiled with mypyc.

from collections.abc import Iterable, Iterator
from typing import Final

from ebpfprof.runtimes.hotspot import exits, interpreter, machine_code
from ebpfprof.runtimes.hotspot.code_cache import Blob, Compiled
from ebpfprof.runtimes.hotspot.exits import (
    OUT_OF_CALL_STUB,
    R13,
    RBP,
    RBX,
    RDX,
    UNREADABLE,
    Exit,
    by_frame_pointer,
    leaving,
    register,
    returning_from,
    word,
)
from ebpfprof.runtimes.hotspot.interpreter import (
    BYTECODE_SLOT,
    METHOD_SLOT,
    OUT_OF_FRAME,
    Stretch,
    is_frame,
)
from ebpfprof.runtimes.hotspot.locations import FROZEN, UNKNOWN, Place, Places
from ebpfprof.runtimes.hotspot.vm import Vm
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor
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

    def site_at(self, cursor: FrameCursor) -> Site:
        site = self._site_at(cursor)
        if site.gap is not None:
            cursor.mark(site.gap)
        return site

    def close(self) -> None:
        self._places.unlink()

    def _site_at(self, cursor: FrameCursor) -> Site:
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

    def _compiled(
        self, cursor: FrameCursor, place: Place, rule: Rule, has_called_method: bool
    ) -> Site:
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

    def _in_interpreter(self, cursor: FrameCursor, stretch: Stretch) -> Site:
        state = stretch.state
        if state == interpreter.WHOLE:
            return self._interpreted(cursor)
        self.rule = self._callers.first_sound(cursor, interpreter.ways_out(stretch, cursor))
        is_entering = cursor.is_interrupted and state < interpreter.LEFT
        method = self._vm.methods.at(register(cursor, RBX)) if is_entering else None
        if method is None:
            return self._places.plain_site(_INTERPRETER)
        return self._places.method_site(method, 0)

    def _interpreted(self, cursor: FrameCursor) -> Site:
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

    def _recover_frame(self, cursor: FrameCursor) -> None:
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

    def _stub(self, cursor: FrameCursor, place: Place, has_called_method: bool) -> Site:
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


def _is_cut_off(cursor: FrameCursor, slot: int) -> bool:
    """If so, the step will say that the copy was too short."""
    return 0 < int(cursor.sample.cut_at) < slot + 8


# MERGED: Finds the caller of code that no record describes: stubs, adapters, and frames half made.
#
# Each of the few ways out that such code can have is tried, and counts only if it leads to a return
# address whose own frame is in order.


_MAX_EXTENSION_BYTES: Final = 1 << 19
_MAX_STUB_BYTES: Final = 4096  # with every vector register saved
_MAX_THAWED_BYTES: Final = 1 << 16
_MOUNTS: Final = "jdk.internal.vm.Continuation.run"


class Callers:
    def __init__(self, vm: Vm, places: Places, library_start: int, library_end: int) -> None:
        self._vm = vm
        self._places = places
        self._library_start = library_start
        self._library_end = library_end

    def first_sound(
        self, cursor: FrameCursor, ways: Iterable[Exit], callee: Blob | None = None
    ) -> Rule:
        """Given a `callee`, only a call of that very blob will do."""
        for way in ways:
            if self._is_sound(cursor, way, callee):
                return way.rule(cursor)
        return UNREADABLE

    def of_stub(self, cursor: FrameCursor, place: Place) -> Rule:
        blob = place.blob
        sp, frame = int(cursor.sp), register(cursor, RBP)
        on_top, by_size = returning_from(sp), leaving(sp + blob.frame_bytes - 16)
        if "adapters" in blob.name:
            return self.first_sound(cursor, [exits.way_out(self._places.ahead(place), cursor)])
        if blob.name.startswith("jni_fast_Get"):  # any native code may call these leaves
            return on_top.rule(cursor)
        if blob.frame_bytes and not cursor.is_interrupted:
            rule = self.first_sound(cursor, [by_size])
            if rule is not UNREADABLE:
                return rule
        # Old return addresses lie about in a frame, but few of them follow a call of this stub.
        rule = self.first_sound(cursor, [leaving(frame), on_top, leaving(sp)], blob)
        if rule is UNREADABLE:  # it was jumped to, or its call has been patched since
            ways = [by_size, on_top] if blob.frame_bytes else [on_top, returning_from(sp + 8)]
            # Until the stub has set RBP, that may be left from an interpreted frame far up.
            if frame + 16 <= sp + blob.frame_bytes and not is_frame(cursor, frame, sp):
                ways.insert(0, leaving(frame))
            if blob.name == "ExceptionBlob":
                ways.append(Exit(sp, 0, RDX))  # where the exception is to go on
            rule = self.first_sound(cursor, ways)
        if rule is UNREADABLE:
            rule = self.first_sound(cursor, self._slots_with_code(cursor, _MAX_STUB_BYTES), blob)
        return rule

    def of_continuation(self, cursor: FrameCursor) -> Rule:
        """Past the frame that mounted a virtual thread, of which only its thread knows the SP."""
        for way in self._slots_with_code(cursor, _MAX_THAWED_BYTES):
            way.rbp_slot = way.return_slot - 8
            if self._is_sound(cursor, way, None) and self._name_of_caller(cursor, way) == _MOUNTS:
                return way.rule(cursor)
        return UNREADABLE

    def _slots_with_code(self, cursor: FrameCursor, reach: int) -> Iterator[Exit]:
        vm, sp = self._vm, int(cursor.sp)
        for slot in range(sp, sp + reach, 8):
            if vm.code_low <= word(cursor, slot) < vm.code_high:
                yield returning_from(slot)

    def _name_of_caller(self, cursor: FrameCursor, way: Exit) -> str:
        pc, interpreter = way.return_address(cursor), self._vm.interpreter
        if interpreter.start <= pc < interpreter.end:
            method = self._vm.methods.at(word(cursor, word(cursor, way.rbp_slot) + METHOD_SLOT))
            return "" if method is None else method.function.name
        place = self._return_to(cursor, pc, way.callers_sp)
        site = None if place is None else self._places.site_of(place)
        return site.location.innermost().name if site and site.location else ""

    def _is_sound(self, cursor: FrameCursor, way: Exit, callee: Blob | None) -> bool:
        vm, pc, sp = self._vm, way.return_address(cursor), way.callers_sp
        if not 0 <= sp - int(cursor.sp) < _MAX_EXTENSION_BYTES:
            return False
        if not vm.code_low <= pc < vm.code_high:
            return callee is not None and self._is_in_library(pc)
        if pc == vm.call_stub_return:
            frame = word(cursor, way.rbp_slot) if way.rbp_slot else register(cursor, RBP)
            return callee is None and frame > sp and self._is_in_library(word(cursor, frame + 8))
        if vm.interpreter.start <= pc < vm.interpreter.end:
            before = vm.interpreter.code_before(pc, machine_code.LONGEST_CALL)
            is_its_call = callee is None or _is_in(callee, machine_code.call_target(before, pc))
            return is_its_call and _finds_interpreted_frame(cursor, way)
        place = self._return_to(cursor, pc, sp)
        if place is None:
            return False
        if callee is not None or not place.is_described:
            target = self._places.call_target(place)
            if target < 0 or (callee is not None and not _is_in(callee, target)):
                return False
        if not isinstance(place.blob, Compiled):
            return True
        is_aligned = sp % 16 == 0 or not place.is_described
        return is_aligned and vm.code_low <= word(cursor, sp + place.depth) < vm.code_high

    def _return_to(self, cursor: FrameCursor, pc: int, sp: int) -> Place | None:
        place = self._places.at(pc, False)
        return (
            self.before_deoptimisation(cursor, place, sp)
            if place and place.is_deoptimised
            else place
        )

    def before_deoptimisation(self, cursor: FrameCursor, handler: Place, sp: int) -> Place | None:
        blob = handler.blob
        pc = word(cursor, sp + blob.original_pc) if isinstance(blob, Compiled) else 0
        place = self._places.at(pc, False) if _is_in(blob, pc) else None
        return place if place is not None and place.is_described else None

    def _is_in_library(self, pc: int) -> bool:
        return self._library_start <= pc < self._library_end


def _finds_interpreted_frame(cursor: FrameCursor, way: Exit) -> bool:
    """Settles where RBP is, if the way out does not say."""
    if way.rbp_slot:
        return is_frame(cursor, word(cursor, way.rbp_slot), way.callers_sp)
    if is_frame(cursor, register(cursor, RBP), way.callers_sp):
        return True
    way.rbp_slot = way.return_slot - 8
    is_pushed = way.rbp_slot >= int(cursor.sp)
    return is_pushed and is_frame(cursor, word(cursor, way.rbp_slot), way.callers_sp)


def _is_in(blob: Blob, address: int) -> bool:
    return blob.start <= address < blob.end
