"""Adds the frames of an Erlang process to the stack trace of the scheduler that runs it.

A stack trace has at most one frame in the JIT's code, which becomes process_main. The Erlang
frames go directly inside it, and so between the scheduler and any NIF or BIF.
"""

# Compiled with mypyc.

from bisect import bisect_right
from typing import Final

from ebpfprof.events import MAX_TIME_NS, SECTION_MEMORY, SECTION_THREAD_POINTER, MemoryChunk, Sample
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, read_i64_le, vec
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.beam import arm64, x86_64
from ebpfprof.runtimes.beam.machine import (
    BYTES_BEFORE_CALL,
    BYTES_OF_VENEER,
    RETURN_ADDRESS_IN_REGISTER,
    FrameSizes,
    Machine,
    ProcessMain,
)
from ebpfprof.runtimes.beam.modules import FUNCTION_HEAD_BYTES, Module, Modules, VmData
from ebpfprof.runtimes.beam.processes import PATH, ProcessReader
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import (
    ADDRESS,
    DETAILS,
    FRAME_BYTES,
    HEAD_BYTES,
    POSITION,
    field,
)
from ebpfprof.runtimes.listing.names import HIDDEN, UNNAMED
from ebpfprof.runtimes.unsupported import (
    WHOLE_FILE,
    FunctionSet,
    attach_unsupported,
    is_generated,
    symbol_bounds,
    unsupported_reason,
)
from ebpfprof.unwind.frame import ADDRESS_LIMIT
from ebpfprof.unwind.frame_list import MAX_FRAMES, FrameList, FrameListBuilder
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule, ending_rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_MACHINES: Final = {each.arch.elf_machine: each for each in (x86_64.MACHINE, arm64.MACHINE)}
_REMEDY: Final = "Erlang's tprof and eprof show its functions"
_UNKNOWN_VM: Final = "its Erlang VM has tables or code that ebpfprof does not know"
_DIRTY_SYMBOLS: Final = ["erts_dirty_process_main", "erts_schedule", "erts_call_dirty_nif"]
_LATE: Final = MissingFrames(Outcome.RUNTIME_LATE)
_NO_CALLER: Final = ending_rule(Outcome.RUNTIME_UNREADABLE)
_RULE: Final = Rule("beam")

_SEARCHED_CODE_BYTES: Final = 64 << 10  # process_main is among the first code that is generated
_SCHEDULER_TOP_BYTES: Final = 8 << 10
_MAX_FUNCTION_BYTES: Final = 1 << 20
_MAX_BLOCKED_STACK_BYTES: Final = 512 << 10
_START_NS: Final = 1_000_000_000
_MAX_CACHED: Final = 1 << 16
_MAX_NATIVE_CALLERS: Final = 16
_NOT_YET_KNOWN: Final[i64] = -1  # the size of the innermost Erlang frame
_MAX_SAVED_LINKS: Final = 4
_MAX_SCHEDULERS: Final = 2048

# What the scheduler was doing.
_NO_JIT_FRAME: Final = 0
_SCHEDULING: Final = 1
_IN_ERLANG: Final = 2


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    data = VmData(elf)
    if not data.has_jit:
        bounds = symbol_bounds(elf, ["process_main"]).values()
        interpreter = FunctionSet(image.path, bounds or WHOLE_FILE)
        cause = f"it runs {data.name} without the JIT"
        return attach_unsupported(interpreter.covers, cause, _REMEDY)
    machine = _MACHINES.get(elf.machine)
    if machine is None:
        return attach_unsupported(is_generated, "Erlang is not read on this CPU", _REMEDY)
    if not data.table_names:
        return attach_unsupported(is_generated, _UNKNOWN_VM, _REMEDY)
    description = (
        f"{data.name} with its JIT. Stacks show the functions and lines of the running Erlang or "
        "Elixir process, between the scheduler's native frames and those of any NIF or BIF."
    )
    file = RuntimeFile(image, elf, ProcessReader(machine, description))
    build = _Build(image.path, machine, data, symbol_bounds(elf, _DIRTY_SYMBOLS))

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        return BeamRuntime(file.lister(context, space, mapping), build, space)

    return attach


class _Build:
    def __init__(
        self, path: str, machine: Machine, data: VmData, symbols: dict[str, tuple[int, int]]
    ) -> None:
        self.path = path
        self.machine = machine
        self.data = data
        self.has_symbols = len(symbols) == len(_DIRTY_SYMBOLS)
        main, schedule, nif = [[symbols[n]] if n in symbols else [] for n in _DIRTY_SYMBOLS]
        self.dirty_main = FunctionSet(path, main)  # runs long NIFs and garbage collections
        self.schedule = FunctionSet(path, schedule)
        self.call_nif = FunctionSet(path, nif)


class BeamRuntime(Runtime):
    def __init__(self, lister: FrameLister, build: _Build, space: AddressSpace) -> None:
        context = self._context = lister.context
        self._lister = lister
        self._build = build
        machine = self._machine = build.machine
        self._scheduler_register: i64 = machine.scheduler_register
        self._process_register: i64 = machine.process_register
        self._stack_register: i64 = machine.stack_register
        self._frame_pointer: i64 = machine.arch.frame_records[0][0].base
        self._return_register: i64 = machine.arch.return_register
        self._has_link_register = machine.arch.return_register != machine.arch.pc
        self._space = space
        self._pid = lister.pid
        self._modules = Modules(context, lister.pid, lister.bias, build.data)
        self._unreadable = unsupported_reason(context, _UNKNOWN_VM, _REMEDY)
        self._stripped = context.missing_frames(
            Outcome.RUNTIME_UNSUPPORTED,
            "shows no Erlang frames on dirty schedulers: use a beam.smp that is not stripped.",
        )
        self._main_site = self._site_of(Line(Function("process_main", "process_main"), 0))
        self._unnamed_site = self._site_of(Line(UNNAMED, 0))
        self._main: ProcessMain | None = None
        self._checked_at = -1  # what has been read is valid for the samples up to this time
        self._searched_at = -1
        self._first_failure = 0
        self._space_changes: i64 = -1
        self._code: list[CodeMapping] = []  # the JIT's
        self._code_start: i64 = 0
        self._code_end: i64 = 0
        self._callers: dict[int, tuple[Rule, MemoryChunk]] = {}  # of process_main, by scheduler
        self._sites: IntMap[Site] = IntMap()  # by an address inside the instruction
        self._by_line: dict[Line, Site] = {}
        self._frame_sizes: dict[int, FrameSizes] = {}  # by function
        self._keeps_sp: dict[int, bool] = {}
        self._exit_address: i64 = 0  # where the first function of every process returns to
        # Of the current sample.
        self._state: i64 = _NO_JIT_FRAME
        self._pc: i64 = 0  # inside the instruction
        self._sp: i64 = 0
        self._kept_sp: i64 = 0
        self._process: i64 = 0  # 0 if its register is not known
        self._link: i64 = 0  # the link register, at an interrupted PC
        self._saved_links: list[int] = []  # what shared code has saved on the scheduler's stack
        self._missing: MissingFrames | None = None

    def describe(self) -> str:
        return self._lister.file.reader.description

    def handles(self, sites: ImageSites) -> bool:
        return _is_jit_memory(sites.image.path)

    def site_at(self, cursor: FrameCursor) -> Site | None:
        if not self.handles(cursor.sites):
            return None
        self._catch_up(cursor.sample)
        main = self._main or self._find_process_main()
        if main is None:  # a perf map may still name the code
            cursor.mark(self._why_not_found(cursor.sample))
            return None
        # A NIF's own JIT has other memory.
        if not self._code_start <= cursor.pc < self._code_end:
            return None
        self._pc = cursor.pc if cursor.is_interrupted else cursor.pc - 1
        self._state = _SCHEDULING if main.start <= int(self._pc) < main.end else _IN_ERLANG
        self._sp = cursor.sp
        self._kept_sp = _value_of(cursor, self._stack_register)
        self._process = _value_of(cursor, self._process_register)
        if self._has_link_register:
            self._find_links(cursor)
        return self._main_site

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        """The callers of process_main never change, so they are read once for each scheduler."""
        scheduler, main = _value_of(cursor, self._scheduler_register), self._main
        if main is None or not 0 < scheduler < ADDRESS_LIMIT:
            return _NO_CALLER
        found = self._callers.get(scheduler) or self._find_caller(scheduler, main, cursor)
        if found is None:
            return _NO_CALLER
        cursor.stack.add(found[1])
        return found[0]

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        state, self._state, self._missing = self._state, _NO_JIT_FRAME, None
        index = self._place_in(frame_list, state)
        if index < 0:
            may_be_dirty = state == _NO_JIT_FRAME and not self._build.has_symbols
            if may_be_dirty and len(self._lister.frames_of(sample)) > HEAD_BYTES:
                self._missing = self._stripped
            return None
        self._catch_up(sample)
        listed = self._lister.frames_of(sample)
        if not listed:
            self._missing = _LATE
            return None
        is_dirty_and_idle = state == _NO_JIT_FRAME and len(listed) < HEAD_BYTES + FRAME_BYTES
        if is_dirty_and_idle and not self._build.call_nif.covers(frame_list.site(index - 1)):
            return None
        if not ((self._main or self._find_process_main()) and self._modules.are_found()):
            self._missing = self._why_not_found(sample)
            return None
        merged = frame_list.new_builder()
        merged.copy_from(frame_list, 0, index)
        outcome = self._add_frames(merged, sample, listed, state, frame_list.sp(index))
        if outcome is Outcome.COMPLETE or merged.count == 0:
            merged.copy_from(frame_list, index, frame_list.count)
        return merged.frame_list(frame_list.outcome if outcome is Outcome.COMPLETE else outcome)

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        return self._missing

    def _find_links(self, cursor: FrameCursor) -> None:
        """Shared code keeps its return address in a register, or in a frame record."""
        self._link = _value_of(cursor, self._return_register) if cursor.is_interrupted else i64(0)
        links: list[int] = []
        self._saved_links = links
        record, stack = _value_of(cursor, self._frame_pointer), cursor.stack
        top = _value_of(cursor, self._scheduler_register)
        while 0 < record < top < ADDRESS_LIMIT and len(links) < _MAX_SAVED_LINKS:
            links.append(stack.word(record + 8) if stack.has_word(record + 8) else i64(0))
            record = stack.word(record) if stack.has_word(record) else i64(0)

    def _why_not_found(self, sample: Sample) -> MissingFrames:
        """The VM may still be starting, or may have ended before it was first read."""
        self._first_failure = self._first_failure or int(sample.time)
        return self._unreadable if int(sample.time) > self._first_failure + _START_NS else _LATE

    def _place_in(self, frame_list: FrameList, state: i64) -> i64:
        """The index of the native frame that runs the Erlang process, or -1."""
        if state == _SCHEDULING:
            return -1
        build = self._build
        for index in range(frame_list.count):
            if state == _IN_ERLANG:
                if frame_list.number(index) == i64(self._main_site.number):
                    return index
            elif build.schedule.covers(frame_list.site(index)):
                break
            elif index and build.dirty_main.covers(frame_list.site(index)):
                return index
        return -1

    def _add_frames(
        self, merged: FrameListBuilder, sample: Sample, listed: bytes, state: i64, sp: i64
    ) -> Outcome:
        if len(listed) < HEAD_BYTES + FRAME_BYTES:
            return Outcome.RUNTIME_UNREADABLE
        start, end = field(listed, HEAD_BYTES + ADDRESS), field(listed, HEAD_BYTES + POSITION)
        at = field(listed, DETAILS + 8)
        is_end_known = start != at
        frame_size = _NOT_YET_KNOWN
        duplicate: i64 = 0
        if state == _IN_ERLANG:
            if start <= self._sp <= end:
                at = self._sp
            elif start <= self._kept_sp <= end and self._is_sp_in_register():
                at = self._kept_sp
            if self._process not in (0, field(listed, DETAILS)) or at % 8:
                return Outcome.RUNTIME_UNREADABLE
            frame_size = self._add_frame(merged, self._pc + 1, sp)
            if frame_size == _NOT_YET_KNOWN:
                for link in self._saved_links or [int(self._link)]:
                    if frame_size == _NOT_YET_KNOWN:
                        frame_size, duplicate = self._add_frame(merged, link, sp), link
            elif frame_size == RETURN_ADDRESS_IN_REGISTER:
                self._add_frame(merged, self._link, sp)

        for chunk in self._stack_of(sample, at, end):
            data, to_offset = chunk.data, chunk.start - chunk.address
            last = min(chunk.address + chunk.size, end) - 8
            if at < chunk.address:
                return Outcome.RUNTIME_UNREADABLE
            while at <= last:
                word = read_i64_le(data, at + to_offset)
                if duplicate:  # shared code may have just pushed it
                    at, duplicate = at + 8 if word == duplicate else at, 0
                    continue
                if frame_size > 0:
                    # A new frame has old return addresses, until its variables are set.
                    above = at + frame_size
                    if above > last or self._is_code(read_i64_le(data, above + to_offset)):
                        at = min(above, end - 8)
                    frame_size = 0
                    continue
                at += 8
                if not self._is_code(word):
                    continue
                if merged.count >= MAX_FRAMES - _MAX_NATIVE_CALLERS:
                    return Outcome.TOO_DEEP
                site = self._site_at(word - 1)
                if site is HIDDEN:
                    if is_end_known and at == end:
                        self._exit_address = word
                    elif word == self._exit_address:
                        return Outcome.COMPLETE
                    continue
                merged.add_runtime_site(site, sp)
                if frame_size == _NOT_YET_KNOWN:
                    frame_size = self._frame_size(word - 1)
        if is_end_known and at >= end:
            return Outcome.COMPLETE
        piece = len(listed) - FRAME_BYTES
        is_cut = at == field(listed, piece + ADDRESS) + field(listed, piece + POSITION)
        return Outcome.COPY_LIMIT if is_cut and is_end_known else Outcome.RUNTIME_UNREADABLE

    def _add_frame(self, merged: FrameListBuilder, return_address: i64, sp: i64) -> i64:
        """Returns the size of its frame, or _NOT_YET_KNOWN if it is no Erlang function."""
        site = self._site_at(return_address - 1) if self._is_code(return_address) else HIDDEN
        if site is HIDDEN:
            return _NOT_YET_KNOWN
        merged.add_runtime_site(site, sp)
        return self._frame_size(return_address - 1)

    def _is_code(self, word: i64) -> bool:
        return self._code_start < word < self._code_end

    def _stack_of(self, sample: Sample, low: i64, end: i64) -> list[MemoryChunk]:
        if sample.section(SECTION_THREAD_POINTER):
            size = min(end - low, _MAX_BLOCKED_STACK_BYTES)
            return [MemoryChunk(low, self._context.read(self._pid, low, size))]
        return [
            MemoryChunk(each.address, each.data)
            for each in sample.sections
            if each.tag == SECTION_MEMORY and 0 < each.address < end
        ]

    def _frame_size(self, address: i64) -> i64:
        module = self._modules.module_at(address)
        if module is None:
            return 0
        index = module.index_of(address)
        start = module.bounds[index] + FUNCTION_HEAD_BYTES
        known = self._frame_sizes.get(start)
        if known is None:
            length = min(module.bounds[index + 1] - start, _MAX_FUNCTION_BYTES)
            if len(self._frame_sizes) == _MAX_CACHED:
                self._frame_sizes = {}
            code = self._context.read(self._pid, start, length)
            known = self._frame_sizes[start] = self._machine.frame_sizes(code)
        size = known[1][max(0, bisect_right(known[0], int(address) - start) - 1)]
        return size if RETURN_ADDRESS_IN_REGISTER <= size < 1 << 20 and size % 8 == 0 else 0

    def _is_sp_in_register(self) -> bool:
        pc, size, test = int(self._pc), BYTES_BEFORE_CALL, self._machine.keeps_sp_in_register
        if test is None:
            return True
        if pc not in self._keeps_sp:
            code = self._context.read(self._pid, pc - size, size)
            if not code:  # the VM has ended
                return False
            if len(self._keeps_sp) == _MAX_CACHED:
                self._keeps_sp = {}
            self._keeps_sp[pc] = test(code)
        return self._keeps_sp[pc]

    def _site_at(self, address: i64) -> Site:
        """HIDDEN for the code that all modules share, and for what is no instruction."""
        site = self._sites.get(address)
        if site is not None:
            return site
        if self._space.find(address) is None:  # data between two blocks of code
            return HIDDEN
        modules, main = self._modules, self._main
        is_in_doubt = any(low <= int(address) < high for low, high in modules.changed)
        module = None if is_in_doubt else modules.module_at(address)
        if module is not None:
            site = self._site_in(module, address)
        elif main is not None and not is_in_doubt:
            # The shared code is generated before any module.
            end = modules.lowest_start(main.start)
            site = HIDDEN if main.start - _SEARCHED_CODE_BYTES < int(address) < end else None
        if site is None:
            self._missing = UNKNOWN_FUNCTION
            return self._unnamed_site
        if self._sites.count >= _MAX_CACHED:
            self._sites, self._by_line = IntMap(), {}
        self._sites.put(address, site)
        return site

    def _site_in(self, module: Module, address: int) -> Site | None:
        # Tracing puts the address of a function's head on the stack.
        if 8 <= address - module.bounds[module.index_of(address)] < FUNCTION_HEAD_BYTES - 1:
            return HIDDEN
        is_veneer = self._machine.is_veneer
        if is_veneer and is_veneer(self._context.read(self._pid, address, BYTES_OF_VENEER)):
            return HIDDEN
        line = module.line_at(address, self._context.with_lines)
        if line is None:
            return None
        if line not in self._by_line:
            self._by_line[line] = self._site_of(line)
        return self._by_line[line]

    def _site_of(self, line: Line) -> Site:
        return self._context.make_site(PATH, [line], _RULE)

    def _catch_up(self, sample: Sample) -> None:
        if int(sample.time) > self._checked_at:
            self._checked_at = max(min(int(sample.time), MAX_TIME_NS), self._context.clock())
            self._modules.check_for_changes()
            if self._modules.changed:
                self._sites, self._frame_sizes, self._keeps_sp = IntMap(), {}, {}
        if self._space.changes != self._space_changes:
            self._space_changes = self._space.changes
            self._code = [m for m in self._space.mappings if _is_jit_memory(m.origin.path)]
            self._find_bounds()

    def _find_bounds(self) -> None:
        """The JIT's memory is all of one kind: two views of a file, or else anonymous."""
        main = self._main
        first = self._space.find(main.start) if main else None
        own = [m for m in self._code if first and m.origin.path == first.origin.path]
        if own:
            self._code_start, self._code_end = own[0].start, own[-1].end

    def _find_process_main(self) -> ProcessMain | None:
        if self._searched_at == self._checked_at:
            return None
        self._searched_at = self._checked_at
        for mapping in self._code[-16:]:
            size = min(int(mapping.end - mapping.start), _SEARCHED_CODE_BYTES)
            code = self._context.read(self._pid, mapping.start, size)
            self._main = self._main or self._machine.find_process_main(code, mapping.start)
        self._find_bounds()
        return self._main

    def _find_caller(
        self, scheduler: int, main: ProcessMain, cursor: FrameCursor
    ) -> tuple[Rule, MemoryChunk] | None:
        """Alignment hides the size of process_main's frame, so a few slots are tried."""
        start = scheduler + main.return_slots().start - 8
        data = b""
        for size in range(_SCHEDULER_TOP_BYTES, 0, -1024):  # the stack's mapping ends soon
            data = data or self._context.read(self._pid, start, size)
        slots = list(main.return_slots()) if data else []
        # Old return addresses lie under the true one, and its caller's own may lie just above it.
        # On arm64, the true one is in a frame record that points at the next word.
        linked = [n for n in slots if _word_in(data, n - slots[0]) == scheduler + n + 8]
        for slot in linked + slots[::-1]:
            word = read_i64_le(data, scheduler + slot - start)
            mapping = cursor.space.find(word - 1) if word > 0 else None
            if mapping is None or mapping.origin.path != self._build.path:
                continue
            if cursor.rule_cache.sites_in(cursor.space, mapping).is_after_call(
                word + mapping.to_offset
            ):
                rule = Rule("beam")
                rule.base, rule.size = self._scheduler_register, slot + 8
                rule.return_register = self._return_register
                rule.saved = vec[i64]([self._return_register, -8, self._frame_pointer, -16])
                rule.switches_stacks = True
                if len(self._callers) == _MAX_SCHEDULERS:
                    self._callers = {}
                found = self._callers[scheduler] = rule, MemoryChunk(start, data)
                return found
        return None


def _word_in(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 8], "little")


def _value_of(cursor: FrameCursor, register: i64) -> i64:
    """0 if it is not known."""
    return cursor.registers.values[register] if cursor.registers.has(register) else i64(0)


def _is_jit_memory(path: str) -> bool:
    return path == "[anonymous]" or path.startswith(("/memfd:", "/dev/shm/"))
