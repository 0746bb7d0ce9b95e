"""Other people's profiles, as `report` reads them, shows them and writes them anew."""

import gzip
import random

from ebpfprof.profile import pprof as pprof_writer
from ebpfprof.profile.model import Function, Line, Location, Mapping
from fuzz.entries import command
from fuzz.mutations import leb128, mutate_bytes, mutate_text, number, word
from fuzz.programs import shapes

from support.push_windows import sample, window
from support.wire import Message

_VIEWS = (
    *([], ["--lines"], ["--tree"], ["--tree", "--inverted"], ["--labels"], ["--by", "pid"]),
    *(["--callers", "main"], ["--focus", "main", "--no-inline"], ["--exact", "--sort", "total"]),
)
_OUTPUTS = ("out.pb.gz", "out.html", "out.svg", "out.speedscope.json", "out.folded")
_MAPS = b"00400000-00500000 r-xp 00000000 08:01 7 /no/shapes-x86_64\n"
# By field, which of a pprof message's own fields are messages too.
_NESTING = {1: {}, 2: {3: {}}, 3: {}, 4: {4: {}}, 5: {}, 11: {}}
_DROP_FRAMES = b"\x38\x01"


def sound_profile():
    mapping = Mapping("/no/shapes-x86_64", 0x1000, 0x9000, 0x1000, "abcd")
    inlined = (Line(Function("_Z5innerv", "_Z5innerv", "a.h", 3), 4),)
    outer = Location(Function("outer", "outer", "a.c", 1), mapping, 0x1500, 2, inlined)
    bare = Location(Function("", ""), mapping, 0x1600)
    samples = [sample("leaf", outer, "main", pid=7), sample(bare, "main", count=3, state="io")]
    return window(*samples).profile._replace(
        time_ns=10**18, mappings=[window().profile.mappings[0], mapping]
    )


def damaged_message(dice, message, nesting=_NESTING):
    """One field of a protobuf message has another value, is left out, or is repeated."""
    fields = [(key, value) for key, values in Message(message).fields.items() for value in values]
    index = dice.randrange(len(fields) + 1)
    key, value = fields[index] if index < len(fields) else (dice.randrange(1, 15), 0)
    if key in nesting and isinstance(value, bytes) and dice.random() < 0.4:
        seed = dice.random()  # all of its kind in the same way
        return b"".join(
            _field(
                k,
                damaged_message(random.Random(seed), v, nesting[k])
                if k == key and isinstance(v, bytes)
                else v,
            )
            for k, v in fields
        )
    if isinstance(value, int):
        value = number(dice)
    elif key in nesting:
        value = damaged_message(dice, value, nesting[key])
    elif nesting is _NESTING:
        value = mutate_text(dice, value)
    else:  # packed numbers, whose count has to stay
        numbers = Message(message).packed(key)
        value = b"".join(leb128(dice.choice((old, number(dice) % 2**64))) for old in numbers)
    fields[index : index + 1] = [(key, value)] * dice.choice((0, 1, 1, 1, 1, 1, 2))
    return b"".join(_field(key, value) for key, value in fields)


def _field(key, value):
    if isinstance(value, int):
        return bytes([key << 3]) + leb128(value % 2**64)
    return bytes([key << 3 | 2]) + leb128(len(value)) + value


def pprof(scratch):
    sound = gzip.decompress(b"".join(pprof_writer.encode(sound_profile()))) + _DROP_FRAMES

    def damaged(dice):
        if dice.random() < 0.1:
            return mutate_bytes(dice, sound)
        message = sound
        for _ in range(dice.choice((1, 1, 2, 4))):
            message = damaged_message(dice, message)
        return message

    return _reported(scratch, [sound], damaged)


def folded(scratch):
    sound = b"main;outer;leaf 12\nmain;a name;read_[k] 3.5\n# a comment\n 1\n_Z1fv;main 7\n"
    return _reported(scratch, [sound], lambda dice: mutate_text(dice, sound))


def gperftools(scratch):
    words = (0, 3, 0, 10000, 0, 5, 3, 0x401500, 0x401500, 0x401600, 2, 1, 0x401700, 0, 1, 0)
    cpu = b"".join(map(word, words))
    heap = b"heap profile: 3: 600 [ 5: 900] @ heap_v2/524288\n"
    heap += b" 2: 400 [ 4: 700] @ 0x401500 0x401600\n 1: 200 [ 1: 200] @ 0x401700\n"
    heap += b"\nMAPPED_LIBRARIES:\n" + _MAPS

    def damaged(dice):
        wild = [number(dice) if n > 2 and dice.random() < 0.1 else w for n, w in enumerate(words)]
        wild = b"".join(map(word, wild)) + _MAPS
        forms = (
            wild,
            mutate_bytes(dice, wild),
            cpu + mutate_text(dice, _MAPS),
            mutate_text(dice, heap),
        )
        return dice.choices(forms, (3, 1, 1, 4))[0]

    return _reported(scratch, [cpu + _MAPS, heap], damaged)


def _reported(scratch, sound, damaged):
    folder = scratch / "builds"
    folder.mkdir(exist_ok=True)
    (folder / "shapes-x86_64").write_bytes(shapes(scratch, "x86_64").data)

    def attempt(dice):
        path, other, content = scratch / "profile", scratch / "other", damaged(dice)
        if dice.random() < 0.1:
            content = dice.choice((mutate_bytes, lambda _, data: data))(
                dice, gzip.compress(content, mtime=0)
            )
        path.write_bytes(content)
        other.write_bytes(dice.choice([*sound, content]))
        files = dice.choice(
            [[path]] * 3 + [[path, other], [path, "--diff", other], [other, "--diff", path]]
        )
        view = [] if "--diff" in files else dice.choice(_VIEWS)
        output = scratch / dice.choice(_OUTPUTS[: -1 if "--diff" in files else None])
        return command("report", *files, *view, "-o", output, "--debug-dir", folder)

    return attempt
