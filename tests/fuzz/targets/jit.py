"""The files of JIT compilers, as they grow, in each compiler's dialect."""

from struct import pack

from ebpfprof.events import NO_FILE, FilePiece
from fuzz.entries import recording, started
from fuzz.mutations import (
    mutate_bytes,
    mutate_records,
    mutate_text,
    mutation_count,
    overwrite_fields,
)
from fuzz.programs import assembled, shapes
from fuzz.samples import TIME, SingleMappingMemory, addresses_in, sample

from support.synthetic import BASE, mapped

_CODE = 0x6000_0000
_FUNCTION_BYTES = 160
_NAMES = (
    b"plain name",
    b"JS:*get size file:///srv/a%20b.js:12:3",
    b"JS:~run /srv/a.js:1:1",
    b"Builtin:InterpreterEntryTrampoline",
    b"RegExp.> src: 'a+' flags: 'g'",
    b"JS:add-3-liftoff",
    b"instance void [Shop] Shop.Box`1[System.Int32]::Add(!0)[Tier0]",
    b"stub<1> AllocateTemporaryEntryPoints<PRECODE_FIXUP>",
)
_STARTS = range(_CODE, _CODE + len(_NAMES) * _FUNCTION_BYTES, _FUNCTION_BYTES)
# The smallest file that is detected as each runtime. V8's builtins are a gap in the unwind table.
_RUNTIME_FILES = {
    "plain": "ret",
    "libcoreclr.so": 'ret; .data; .ascii "@(#)Version 9.0"',
    "node": """
        .cfi_startproc; ret; .cfi_endproc; .fill 0x14000, 8, 0xc35de58948559090
        .cfi_startproc; ret; .cfi_endproc
        .data; .globl _ZN2v88internal7Version6major_E; _ZN2v88internal7Version6major_E: .long 12
    """,
}


class _GrowingFile:
    """A file that grows by random amounts, and is sometimes truncated."""

    def __init__(self, dice, ending, content):
        self._dice, self._ending, self._content = dice, ending, content
        self._written = 0

    def read(self, pid, path, offset, size):
        if not path.endswith(self._ending):
            return FilePiece(TIME, NO_FILE, b"")
        self._written += self._dice.randrange(len(self._content) + 1)
        if self._dice.random() < 0.03:
            self._written //= 4
        content = self._content[: self._written]
        return FilePiece(TIME, len(content), content[offset : offset + size], TIME)

    def release(self, pid):
        pass


def perf_map(scratch):
    def content(dice, code):
        rows = zip(_STARTS, _NAMES, strict=True)
        lines = [b"%x %x %s\n" % (start, _FUNCTION_BYTES, name) for start, name in rows]
        return _some_damaged(dice, lines, mutate_text)

    return _target(scratch, ".map", content)


def jitdump(scratch):
    source = "push %rbp; .cfi_def_cfa_offset 16; .fill 200, 1, 0x90"
    table = assembled(scratch, "one", f".cfi_startproc; {source}; .cfi_endproc").content(
        ".eh_frame"
    )

    def record(kind, body):
        return pack("<IIQ", kind, 16 + len(body), TIME) + body

    def content(dice, code):
        bodies = []
        for start, name in zip(_STARTS, _NAMES, strict=True):
            rows = [pack("<Qi4x", start + 9 * n, n) + b"/srv/a.js\0" for n in range(3)]
            instructions = code[start - _CODE :][:_FUNCTION_BYTES]
            bodies += [(2, pack("<QQ", start, len(rows)) + b"".join(rows))]
            bodies += [(4, pack("<QQQ", len(table) + 4, 4, 0) + table + bytes(4))] * (
                start & 32 > 0
            )
            load = pack("<8xQQQ8x", start, start, _FUNCTION_BYTES)
            bodies += [(0, load + name + b"\0" + instructions)]
        bodies += [(1, pack("<8xQQQQ8x", 0, *dice.sample(_STARTS, 2), _FUNCTION_BYTES))]
        records = [
            record(kind, mutate_bytes(dice, body) if dice.random() < 0.2 else body)
            for kind, body in bodies
        ]
        dump = b"".join([pack("<4sII20xQ", b"DTiJ", 1, 40, 0), *mutate_records(dice, records)])
        return overwrite_fields(dice, dump) if dice.random() < 0.3 else dump

    return _target(scratch, ".dump", content)


def _some_damaged(dice, records, damage):
    for index in dice.choices(range(len(records)), k=min(mutation_count(dice), 4)):
        records[index] = damage(dice, records[index])
    return b"".join(mutate_records(dice, records))


def _target(scratch, ending, content):
    programs = [
        assembled(scratch, f"jit/{name}", source) for name, source in _RUNTIME_FILES.items()
    ]
    text = shapes(scratch, "x86_64").content(".text")

    def attempt(dice):
        program, code = dice.choice(programs), text[dice.randrange(len(text) // 2) :][:2048]
        code = overwrite_fields(dice, code, times=dice.choice((1, 100)))
        file = _GrowingFile(dice, ending, content(dice, code))
        addresses = [dice.randrange(_CODE, _STARTS.stop + 50) for _ in range(8)]
        addresses += addresses_in(dice, program, 2)
        samples = [sample(dice, program.arch, addresses) for _ in range(8)]
        events = [mapped(_CODE, _CODE + 4096), mapped(BASE - 4096, BASE, "/no/jit-1.dump")]
        events = [*started(program.path), *events, *sorted(samples, key=lambda each: each.time)]
        return recording(events, ["dwarf", "fp"], SingleMappingMemory(_CODE, code), file)

    return attempt
