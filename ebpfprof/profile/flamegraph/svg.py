"""Writes a flame graph as SVG, without scripts and with a tooltip on each frame.

The root is at the top, since an image cannot scroll itself past the tips of deep stacks.
"""

from bisect import bisect_right
from collections.abc import Iterator
from html import escape
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from ebpfprof.profile.flamegraph import captions, palette
from ebpfprof.profile.flamegraph.frames import FrameKey, FrameKind, key_of, stack_encoder
from ebpfprof.profile.flamegraph.palette import Pair
from ebpfprof.profile.model import NUMBER_BYTES, Labels, Profile, ValueType
from ebpfprof.profile.reasons import MEANINGS, reason_in
from ebpfprof.profile.stacks import Numbering, weights_by_labels
from ebpfprof.text import printable

_WIDTH, _MARGIN, _HEADER, _ROW = 1200, 16, 68, 18
_SPAN = _WIDTH - 2 * _MARGIN
_NARROWEST, _VISIBLE = 0.25, 2  # pixels
_LETTER = 6.7  # the font is monospaced, since nothing here can measure text
_FONTS = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_PAGE, _TEXT, _FAINT = ("#ffffff", "#14161b"), ("#1c2028", "#e7e9ee"), ("#626b7a", "#98a1b1")
ROOT = FrameKey("all", FrameKind.GROUP, "")


class Box(NamedTuple):
    key: FrameKey
    is_inlined: bool
    depth: int
    start: int
    before: int  # the base's weight, in a difference
    after: int

    @property
    def weight(self) -> int:
        return self.before + self.after


class FlameLayout:
    """Lays out the boxes that are wide enough to see, and never visits the others.

    The stacks are sorted, so a box is a range of them, and its weight a difference of prefix sums.
    """

    def __init__(self, profile: Profile) -> None:
        numbers: Numbering[tuple[FrameKey, bool]] = Numbering()
        values = [sample.values[profile.default_type] for sample in profile.samples]
        self.is_difference = min(values, default=0) < 0
        # A difference colours by change, and must pair a call with its inlined version.
        encoder = stack_encoder(
            lambda frames: numbers.packed(
                [(key_of(frame), frame.is_inlined and not self.is_difference) for frame in frames]
            )
        )
        bases = {
            labels: numbers.packed([(program, False)])
            for labels, program in _programs(profile).items()
        }
        stacks = list(map(encoder.encoded, profile.samples))
        if bases:
            stacks = [
                bases[s.labels] + stack for s, stack in zip(profile.samples, stacks, strict=True)
            ]
        order = sorted(range(len(stacks)), key=stacks.__getitem__)
        values = [values[n] for n in order]
        self._frames = numbers.keys
        self._stacks = [stacks[n] for n in order]
        self._before = [0, *accumulate([-value if value < 0 else 0 for value in values])]
        self._after = [0, *accumulate([value if value > 0 else 0 for value in values])]
        self.root = Box(ROOT, False, 0, 0, self._before[-1], self._after[-1])

    def boxes(self, min_share: float) -> Iterator[Box]:
        """Yields callers before their callees. The heaviest callee is leftmost."""
        min_weight = self.root.weight * min_share
        pending = [(self.root, 0, len(self._stacks))] if self.root.weight else []
        while pending:
            box, first, end = pending.pop()
            yield box
            start = box.start
            callees = self._callees(box.depth, first, end, min_weight)
            for callee, low, high in sorted(callees, key=lambda c: (-c[0].weight, c[0].key)):
                pending.append((callee._replace(start=start), low, high))
                start += callee.weight

    def _callees(
        self, depth: int, first: int, end: int, min_weight: float
    ) -> Iterator[tuple[Box, int, int]]:
        callee_of = itemgetter(slice(depth * NUMBER_BYTES, (depth + 1) * NUMBER_BYTES))
        while first < end:
            callee = callee_of(self._stacks[first])
            past = bisect_right(self._stacks, callee, first, end, key=callee_of)
            before = self._before[past] - self._before[first]
            after = self._after[past] - self._after[first]
            if callee and before + after >= min_weight:
                key, is_inlined = self._frames[int.from_bytes(callee, "little")]
                yield Box(key, is_inlined, depth + 1, 0, before, after), first, past
            first = past


def encode(profile: Profile) -> Iterator[bytes]:
    yield "\n".join(_SvgWriter(profile).elements()).encode() + b"\n"


class _SvgWriter:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._measure = profile.sample_types[profile.default_type]
        self._notes = captions.notes(profile)
        self._top = _HEADER + _ROW * len(self._notes)
        layout = FlameLayout(profile)
        self._root, self._is_difference = layout.root, layout.is_difference
        # Very narrow boxes are drawn, but do not add to the height.
        self._depth = max((box.depth for box in layout.boxes(_VISIBLE / _SPAN)), default=0)
        self._boxes = [box for box in layout.boxes(_NARROWEST / _SPAN) if box.depth <= self._depth]
        self._colours: Numbering[Pair] = Numbering()

    def elements(self) -> Iterator[str]:
        title = captions.title(self._profile)
        height = self._top + _ROW * (self._depth + 1) + _MARGIN
        yield (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="{_FONTS}" font-size="11">'
        )
        yield f'<rect width="{_WIDTH}" height="{height}" {self._paint(_PAGE)}/>'
        yield self._text(title, _MARGIN, 30, _TEXT, ' font-size="17" font-weight="bold"')
        yield self._text(" · ".join([self._total(), *captions.when(self._profile)]), _MARGIN, 50)
        for number, note in enumerate(self._notes, 1):
            yield self._text(note, _MARGIN, 50 + _ROW * number, _TEXT)
        yield from self._legend()
        yield from map(self._frame, self._boxes)
        # A renderer that knows no styles still has the light colours, which are attributes.
        rules = "".join(f".c{n}{{fill:{dark}}}" for n, (_, dark) in enumerate(self._colours.keys))
        yield f"<style>@media (prefers-color-scheme:dark){{{rules}}}</style>"
        yield "</svg>"

    def _total(self) -> str:
        name = printable(self._measure.name)
        if not self._root.weight:
            return f"{name}: no samples"
        if self._is_difference:
            return f"{name}: {_change(self._root, self._measure)}"
        return f"{name}: {captions.amount(self._root.after, self._measure)}"

    def _legend(self) -> Iterator[str]:
        if self._is_difference:
            steps = {"shrank": -palette.STEPS, "same": 0, "grew": palette.STEPS}
            keys = {word: palette.change_colour(step) for word, step in steps.items()}
        else:
            drawn = {(box.key.kind, box.is_inlined) for box in self._boxes}
            keys = {
                _kind_text(kind, is_inlined): palette.frame_colour(kind, is_inlined, 2)
                for kind in FrameKind
                for is_inlined in (False, True)
                if (kind, is_inlined) in drawn and kind is not FrameKind.GROUP
            }
        x: float = _WIDTH - _MARGIN + 14
        for word, colour in reversed(keys.items()):
            x -= len(word) * _LETTER + 29
            yield f'<rect x="{x:.1f}" y="41" width="10" height="10" rx="2" {self._paint(colour)}/>'
            yield self._text(word, x + 15, 50)

    def _frame(self, box: Box) -> str:
        scale = _SPAN / self._root.weight
        x, y = _MARGIN + box.start * scale, self._top + box.depth * _ROW
        width = box.weight * scale
        width -= min(0.7, width / 4)  # the gap to its neighbour
        name = printable(box.key.name)
        if self._is_difference:
            fill = palette.change_colour(palette.change_step(box.before, box.after))
        else:
            fill = palette.frame_colour(box.key.kind, box.is_inlined, palette.shade(name))
        label = ""
        if (room := int((width - 6) / _LETTER)) >= 3:
            fitted = name if len(name) <= room else name[: room - 1] + "…"
            slant = ' font-style="italic"' if box.is_inlined else ""
            label = self._text(fitted, x + 4, y + 12.5, palette.ink(fill), slant)
        return (
            f"<g><title>{escape(name)}\n{escape(self._tooltip(box))}</title>"
            f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_ROW - 1}" rx="1.5" '
            f"{self._paint(fill)}/>{label}</g>"
        )

    def _tooltip(self, box: Box) -> str:
        if self._is_difference:
            weight = _change(box, self._measure)
        else:
            share = box.after / self._root.after
            weight = f"{captions.amount(box.after, self._measure)}, {share:.2%}"
        name, kind, script = box.key
        if kind is FrameKind.GROUP:
            return weight
        where = MEANINGS.get(reason_in(name)) or printable(script)
        return f"{weight}\n{_kind_text(kind, box.is_inlined)}{f': {where}' if where else ''}"

    def _text(self, text: str, x: float, y: float, colour: Pair = _FAINT, more: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y}" {self._paint(colour)}{more}>{escape(text)}</text>'

    def _paint(self, colour: Pair) -> str:
        return f'class="c{self._colours.number(colour)}" fill="{colour[0]}"'


def _kind_text(kind: FrameKind, is_inlined: bool) -> str:
    return f"{kind}, inlined" if is_inlined else kind


def _change(box: Box, measure: ValueType) -> str:
    before, after = captions.amount(box.before, measure), captions.amount(box.after, measure)
    growth = f"{box.after / box.before - 1:+.1%}" if box.before else "new"
    return f"{before} → {after}, {growth}"


def _programs(profile: Profile) -> dict[Labels, FrameKey]:
    """Where several programs ran, each one's stacks start from a frame with its name."""
    programs = {
        labels: FrameKey(str(dict(labels).get("comm", "[no process]")), FrameKind.GROUP, "")
        for labels in weights_by_labels(profile)
    }
    return programs if len(set(programs.values())) > 1 else {}
