"""Profiles for the drawn formats, whose every share is known by construction."""

from ebpfprof.profile.formats import encoder_for
from ebpfprof.profile.model import (
    KERNEL_PATH,
    Function,
    Line,
    Location,
    Mapping,
    Profile,
    Sample,
    ValueType,
)
from ebpfprof.report.diff import difference

TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
PROGRAM, KERNEL, PYTHON = (
    Mapping(path, 0, 1 << 20, 0, "") for path in ("/opt/shop", KERNEL_PATH, "[python]")
)
HOSTILE = (
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "<!--<script>]]></title></svg>&amp;",
    "${script} $title {} %s \\",
    "\x1b[31m\x00\n\u2028\u202e\uffff\udce9",
    "__proto__",
)
HOSTILE_AS_SHOWN = (*HOSTILE[:4], r"\x1b[31m\x00\n\u2028\u202e\uffff\xe9", HOSTILE[5])


def at(name, mapping=PROGRAM, file="", line=0, inlined=()):
    lines = tuple(Line(Function(inner, "", file), line + 100) for inner in inlined)
    return Location(Function(name, "", file, 1 if file else 0), mapping, 0, line, lines)


def thread(comm, pid, name, tid):
    return (("pid", pid), ("tid", tid), ("comm", comm), ("thread", name))


def profile_of(*rows, types=TYPES):
    """Each row is a stack, root first, its values and its labels."""
    samples = [Sample(stack[::-1], values, labels) for stack, values, labels in rows]
    mappings = dict.fromkeys(place.mapping for row in rows for place in row[0] if place.mapping)
    return Profile(types, len(types) - 1, types[-1], 1, 0, 0, list(mappings), samples)


def shop():
    """10 s in all. Each stack is one sample, so the two measures give different shares."""
    main, serve = at("main"), at("serve", file="/src/serve.c", line=7)
    parse, parse_later = (at("parse", file="/src/parse.c", line=line) for line in (10, 20))
    peek = at("parse", file="/src/parse.c", line=30, inlined=["peek"])
    view = at("view", PYTHON, "app/views.py", 5, inlined=["escape"])
    first, second = thread("shop", 10, "shop", 10), thread("shop", 10, "worker", 11)
    stacks = [
        ([main, serve, parse, peek], 3.0, first),
        ([main, serve, parse_later], 1.0, second),
        ([main, serve, at("write"), at("vfs_write", KERNEL)], 2.5, second),
        ([main, view], 2.0, first),
        ([at("[incomplete: no-table]", None), parse], 1.5, thread("cron", 20, "cron", 20)),
    ]
    return profile_of(*[(stack, (1, int(time * 10**9)), who) for stack, time, who in stacks])


def changed():
    """Of 10 s before, and 12 s after. The builds lie at different paths, as do the pids."""

    def side(path, pid, **seconds):
        mapping, labels = Mapping(path, 0, 1 << 20, 0, ""), thread("shop", pid, "shop", pid)
        return profile_of(
            *[
                ([at("main", mapping), at(name, mapping)], (time, time * 10**9), labels)
                for name, time in seconds.items()
            ]
        )

    base = side("/v1/shop", 1, grew=2, shrank=4, same=3, gone=1)
    return difference(base, side("/v2/shop", 2, grew=6, shrank=1, same=3, new=2), 1.0)


def hostile():
    """Every string that a profile has is one of HOSTILE."""
    rows = [
        ([at(text, Mapping(text, 0, 1, 0, ""), text, 1)], (1, 9 - n), thread(text, n, text, n))
        for n, text in enumerate(HOSTILE)
    ]
    return profile_of(*rows, types=(ValueType(*HOSTILE[:2]), ValueType(*HOSTILE[2::2][:2])))


def encoded(profile, ending):
    return b"".join(encoder_for(ending)(profile))
