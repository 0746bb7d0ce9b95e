"""Writes the interactive flame graph: one page that contains its viewer and its data."""

import hashlib
import json
from array import array
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import Any

from ebpfprof.native import fast_zlib
from ebpfprof.profile.flamegraph import captions, palette
from ebpfprof.profile.flamegraph.frames import (
    FrameKey,
    FrameKind,
    GraphFrame,
    key_of,
    stack_encoder,
)
from ebpfprof.profile.model import NUMBER_BYTES, Labels, Profile
from ebpfprof.profile.reasons import MEANINGS, reason_in
from ebpfprof.profile.stacks import Numbering
from ebpfprof.text import printable

_VIEWER = Path(__file__).with_name("viewer")
_SCRIPTS = ("profile", "tree", "graph", "panels", "viewer", "input")  # joined in this order
_Thread = tuple[str, ...]  # comm, pid, thread and tid; each is empty if unknown


def encode(profile: Profile) -> Iterator[bytes]:
    script = "\n".join((_VIEWER / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = (_VIEWER / "style.css").read_text("utf-8")
    data = page_data(profile)
    page = Template((_VIEWER / "page.html").read_text("utf-8")).substitute(
        title=escape(data["title"]),
        # Without a "<", nothing in a name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=_hash(script),
        style=style,
        style_hash=_hash(style),
    )
    yield page.encode()


def _hash(text: str) -> str:
    """The page's Content-Security-Policy allows only the script and style with these hashes."""
    return "sha256-" + b64encode(hashlib.sha256(text.encode()).digest()).decode()


def page_data(profile: Profile) -> dict[str, Any]:
    """Returns names as JSON and numbers as packed columns, for viewer/profile.js."""
    is_difference = captions.has_two_sides(profile)
    numbers: Numbering[GraphFrame] = Numbering()
    stacks = list(map(stack_encoder(numbers.packed).encoded, profile.samples))
    sites = numbers.keys
    order = sorted(range(len(stacks)), key=stacks.__getitem__)  # sorted stacks compress much better
    samples = [profile.samples[n] for n in order]

    owners: Numbering[_Thread] = Numbering()
    label_sets = dict.fromkeys(sample.labels for sample in samples)
    owner_numbers = {each: owners.number(_thread_of(each, is_difference)) for each in label_sets}
    functions: Numbering[FrameKey] = Numbering()
    paths: Numbering[str] = Numbering()
    columns: dict[str, array[Any]] = {
        "values": array("d", [value for sample in samples for value in sample.values]),
        "owners": array("I", [owner_numbers[sample.labels] for sample in samples]),
        "bounds": array("I", [0, *accumulate(len(stacks[n]) // NUMBER_BYTES for n in order)]),
        "sites": array("I", b"".join([stacks[n] for n in order])),
        "siteFunctions": array("I", [functions.number(key_of(site)) for site in sites]),
        "siteFiles": array("I", [paths.number(site.function.file) for site in sites]),
        "siteLines": array("d", [site.line for site in sites]),
        "siteBinaries": array("I", [paths.number(site.binary) for site in sites]),
        "siteInlined": array("I", [site.is_inlined for site in sites]),
    }
    names = [printable(function.name) for function in functions.keys]
    reasons = [
        function.name for function in functions.keys if function.kind is FrameKind.INCOMPLETE
    ]
    return {
        "title": captions.title(profile),
        "when": captions.when(profile),
        "notes": captions.notes(profile),
        "isDifference": is_difference,
        "measures": [
            {"name": printable(measure.name), "scales": captions.scales(measure)}
            for measure in profile.sample_types
        ],
        "defaultMeasure": profile.default_type,
        "owners": [list(map(printable, owner)) for owner in owners.keys],
        "names": names,
        "kinds": [function.kind for function in functions.keys],
        "shades": list(map(palette.shade, names)),
        "paths": list(map(printable, paths.keys)),
        "meanings": [(printable(name), MEANINGS.get(reason_in(name), "")) for name in reasons],
        "colours": _colours(),
        "columns": {
            name: b64encode(fast_zlib.compress(column, 1)).decode()
            for name, column in columns.items()
        },
    }


def _thread_of(labels: Labels, is_difference: bool) -> _Thread:
    known = dict(labels)
    if is_difference:  # no id is the same on both sides
        known |= {"pid": "", "tid": ""}
    return tuple(str(known.get(key, "")) for key in ("comm", "pid", "thread", "tid"))


def _colours() -> dict[str, Any]:
    def with_ink(fill: palette.Pair) -> dict[str, palette.Pair]:
        return {"fill": fill, "ink": palette.ink(fill)}

    steps = range(-palette.STEPS, palette.STEPS + 1)
    return {
        "changes": [with_ink(palette.change_colour(step)) for step in steps],
        **{
            kind: [
                [with_ink(palette.frame_colour(kind, is_inlined, n)) for n in range(palette.SHADES)]
                for is_inlined in (False, True)
            ]
            for kind in FrameKind
        },
    }
