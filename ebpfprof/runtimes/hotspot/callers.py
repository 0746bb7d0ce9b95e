"""Finds the caller of code that no record describes: stubs, adapters, and frames half made.

Each of the few ways out that such code can have is tried, and counts only if it leads to a return
address whose own frame is in order.
"""

# Compiled with mypyc.

from collections.abc import Iterable, Iterator
from typing import Final

from ebpfprof.runtimes.hotspot import adapters, machine_code
from ebpfprof.runtimes.hotspot.blobs import Blob, Compiled
from ebpfprof.runtimes.hotspot.exits import (
    RBP,
    RDX,
    UNREADABLE,
    Exit,
    leaving,
    register,
    returning_from,
    word,
)
from ebpfprof.runtimes.hotspot.interpreter import METHOD_SLOT, is_frame
from ebpfprof.runtimes.hotspot.places import Place, Places
from ebpfprof.runtimes.hotspot.vm import Vm
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Cursor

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

    def first_sound(self, cursor: Cursor, ways: Iterable[Exit], callee: Blob | None = None) -> Rule:
        """Given a `callee`, only a call of that very blob will do."""
        for way in ways:
            if self._is_sound(cursor, way, callee):
                return way.rule(cursor)
        return UNREADABLE

    def of_stub(self, cursor: Cursor, place: Place) -> Rule:
        blob = place.blob
        sp, frame = int(cursor.sp), register(cursor, RBP)
        on_top, by_size = returning_from(sp), leaving(sp + blob.frame_bytes - 16)
        if "adapters" in blob.name:
            return self.first_sound(cursor, [adapters.way_out(self._places.ahead(place), cursor)])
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

    def of_continuation(self, cursor: Cursor) -> Rule:
        """Past the frame that mounted a virtual thread, of which only its thread knows the SP."""
        for way in self._slots_with_code(cursor, _MAX_THAWED_BYTES):
            way.rbp_slot = way.return_slot - 8
            if self._is_sound(cursor, way, None) and self._name_of_caller(cursor, way) == _MOUNTS:
                return way.rule(cursor)
        return UNREADABLE

    def _slots_with_code(self, cursor: Cursor, reach: int) -> Iterator[Exit]:
        vm, sp = self._vm, int(cursor.sp)
        for slot in range(sp, sp + reach, 8):
            if vm.code_low <= word(cursor, slot) < vm.code_high:
                yield returning_from(slot)

    def _name_of_caller(self, cursor: Cursor, way: Exit) -> str:
        pc, interpreter = way.return_address(cursor), self._vm.interpreter
        if interpreter.start <= pc < interpreter.end:
            method = self._vm.methods.at(word(cursor, word(cursor, way.rbp_slot) + METHOD_SLOT))
            return "" if method is None else method.function.name
        place = self._return_to(cursor, pc, way.callers_sp)
        site = None if place is None else self._places.site_of(place)
        return site.location.innermost().name if site and site.location else ""

    def _is_sound(self, cursor: Cursor, way: Exit, callee: Blob | None) -> bool:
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

    def _return_to(self, cursor: Cursor, pc: int, sp: int) -> Place | None:
        place = self._places.at(pc, False)
        return (
            self.before_deoptimisation(cursor, place, sp)
            if place and place.is_deoptimised
            else place
        )

    def before_deoptimisation(self, cursor: Cursor, handler: Place, sp: int) -> Place | None:
        blob = handler.blob
        pc = word(cursor, sp + blob.original_pc) if isinstance(blob, Compiled) else 0
        place = self._places.at(pc, False) if _is_in(blob, pc) else None
        return place if place is not None and place.is_described else None

    def _is_in_library(self, pc: int) -> bool:
        return self._library_start <= pc < self._library_end


def _finds_interpreted_frame(cursor: Cursor, way: Exit) -> bool:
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
