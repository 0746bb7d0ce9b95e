"""The structures that are read from a runtime's memory, which its program can overwrite."""

from ebpfprof.events import SECTION_CPYTHON_FRAMES, SECTION_MEMORY, SECTION_THREAD_POINTER, Section
from ebpfprof.runtimes.cpython import layouts
from ebpfprof.runtimes.hotspot.methods import CompressedStream, line_table, scope_chain
from ebpfprof.runtimes.listing.lists import ListedFrame, pack_list
from fuzz.entries import recording, started
from fuzz.mutations import mutate_bytes, number, overwrite_fields, word
from fuzz.programs import assembled
from fuzz.samples import SingleMappingMemory, addresses_in, sample

from support.synthetic import BASE, SP

_VERSION = b"VERS"
_LIBPYTHON = f"""
    .globl Py_GetVersion, Py_Version, _PyEval_EvalFrameDefault
    Py_GetVersion: _PyEval_EvalFrameDefault: .cfi_startproc; .fill 64, 1, 0x90; .cfi_endproc
    .size _PyEval_EvalFrameDefault, 64
    .section .PyRuntime, "a"; .fill {layouts.DEBUG_OFFSETS_BYTES}, 1, 0
    Py_Version: .ascii "{_VERSION.decode()}"
"""
_OBJECT_BYTES = 256
_THREAD_POINTER = 0x4000_0000


def cpython(scratch):
    program = assembled(scratch, "libpython", _LIBPYTHON)
    runtime = program.sections[".PyRuntime"][0]

    def attempt(dice):
        minor, path = dice.randrange(8, 17), scratch / "libpython3.so"
        version = bytes([0xF0, 0, minor, 3])
        data = bytearray(program.data.replace(_VERSION, version))
        layout = layouts.fixed_layout(min(minor, 12), 0, 8)
        if minor >= 13:
            described = _debug_offsets(dice, minor, version, layout)
            data[runtime : runtime + len(described)] = described
        path.write_bytes(data)
        start = BASE + runtime
        heap, frames = _interpreter(dice, layout, start)
        heap = overwrite_fields(dice, heap, times=dice.choice((1, 10, 100)))
        addresses = addresses_in(dice, program, 4)

        def runtime_data():
            if dice.random() < 0.3:
                return [Section(SECTION_THREAD_POINTER, word(_THREAD_POINTER))]
            listed = pack_list(frames, dice.choice((0, 0, 1, 2)), (SP + 64, start))
            return [
                Section(SECTION_CPYTHON_FRAMES, overwrite_fields(dice, listed)),
                Section(SECTION_MEMORY, heap, start),
            ]

        samples = [sample(dice, program.arch, addresses, sections=runtime_data()) for _ in range(4)]
        return recording([*started(path), *samples], ["dwarf"], SingleMappingMemory(start, heap))

    return attempt


def hotspot(scratch):
    """The compressed records. For other structures, give the `raw` target a capture of a JVM."""
    sound = (b"\x09\x12\xff\xc5\x03\x07\x21\0", b"\1\1\2\3\2\3\xc9\2")

    def attempt(dice):
        data, lowest = mutate_bytes(dice, dice.choice(sound)), dice.randrange(2)
        position = dice.choice((0, 1, 4, number(dice) % 2**32))
        lines = line_table(CompressedStream(data, position, lowest))
        chain = scope_chain(CompressedStream(data, position, lowest), data)
        return [lines, [(frame.method, frame.index) for frame in chain]]

    return attempt


def _debug_offsets(dice, minor, version, layout):
    """From 3.13 on, the file says where the fields are."""
    data = bytearray((layouts.DEBUG_COOKIE + version).ljust(layouts.DEBUG_OFFSETS_BYTES, b"\0"))
    known = layout._asdict() | layout.offsets._asdict() | {"own_gil": 0}
    for name, places in layouts.DESCRIBED_AT.items():
        if at := 8 * places[layouts.SELF_DESCRIBING.index(min(minor, 15))]:
            data[at : at + 8] = word(number(dice) if dice.random() < 0.02 else known[name])
    return data


def _interpreter(dice, layout, start):
    """One thread, in three frames of one function. Also gives them as BPF would list them."""
    at, heap = layout.offsets, bytearray(11 * _OBJECT_BYTES)
    places = range(start + _OBJECT_BYTES, start + len(heap), _OBJECT_BYTES)
    interpreter, thread, cframe, code, name, file, lines, *frames = places

    def put(address, value):
        data = value if isinstance(value, bytes) else word(value)
        heap[address - start : address - start + len(data)] = data

    put(start + at.first_interpreter, interpreter)
    put(interpreter + at.interpreter_threads, thread)
    put(thread + at.thread_id, _THREAD_POINTER)
    put(thread + at.thread_frame, cframe if at.has_cframe and layout.minor < 13 else frames[0])
    put(cframe + at.cframe_frame, frames[0])
    put(code + at.code_first_line, word(dice.choice((7, number(dice))), 4))
    for field, value in ((at.code_full_name, name), (at.code_file, file), (at.code_lines, lines)):
        put(code + field, value)
    for text in (name, file):
        put(text + at.string_length, 4)
        put(text + at.string_hash + 8, (dice.choice((1, 2, 4)) | 0x18) << at.string_kind_bit)
        put(text + at.string_bytes, b"n\xe4\x00\xd8")
    put(lines + at.bytes_length, 64)
    put(lines + at.bytes_bytes, dice.randbytes(64))
    listed = []
    for frame, caller in zip(frames, [*frames[1:], dice.choice((0, 0, 0, frames[0]))], strict=True):
        instruction = dice.randrange(99) + (code + layout.code_instructions) * (layout.minor > 10)
        put(frame + at.frame_previous, caller)
        put(frame + at.frame_code, code)
        put(frame + at.frame_instruction, instruction)
        listed.append(ListedFrame(frame, code, instruction, dice.getrandbits(60)))
    return heap, [*listed, ListedFrame(SP + 80)]
