"""The colours of both flame graphs. Each is a pair: on a light page, and on a dark one."""

import colorsys
import math
import zlib

from ebpfprof.profile.flamegraph.frames import FrameKind

Pair = tuple[str, str]

SHADES = 5  # of each kind, so that neighbours differ
STEPS = 6  # of a difference, in each direction

# The hues of the first and last shade, the saturation, and the lightness on a light page.
_TONES = {
    FrameKind.NATIVE: (21, 42, 0.95, 0.66),
    FrameKind.MANAGED: (140, 170, 0.52, 0.57),
    FrameKind.KERNEL: (212, 236, 0.82, 0.75),
    FrameKind.INCOMPLETE: (344, 344, 0.80, 0.66),
    FrameKind.GROUP: (220, 220, 0.14, 0.84),
}
_RED, _BLUE = 4, 214


def shade(name: str) -> int:
    """A name has the same shade in every profile."""
    return zlib.crc32(name.encode(errors="replace")) % SHADES


def frame_colour(kind: FrameKind, is_inlined: bool, shade_number: int) -> Pair:
    """An inlined frame keeps the hue of its kind, but is pale."""
    first, last, saturation, lightness = _TONES[kind]
    hue = first + (last - first) * shade_number / (SHADES - 1)
    if is_inlined:
        return _rgb(hue, saturation, 0.87), _rgb(hue, saturation * 0.62, 0.81)
    if kind is FrameKind.GROUP:
        return _rgb(hue, saturation, lightness), _rgb(hue, saturation, 0.28)
    return _rgb(hue, saturation, lightness), _rgb(hue, saturation * 0.82, lightness - 0.06)


def change_step(before: int, after: int) -> int:
    """Ranges from -STEPS for what has gone to STEPS for what is new. viewer/graph.js must agree."""
    if before == after:
        return 0
    step = math.floor(math.sqrt(abs(after - before) / max(before, after)) * STEPS)
    return step if after > before else -step


def change_colour(step: int) -> Pair:
    if not step:
        return _rgb(220, 0.12, 0.89), _rgb(220, 0.10, 0.22)
    hue, strength = _RED if step > 0 else _BLUE, abs(step) / STEPS
    return (
        _rgb(hue, 0.50 + 0.40 * strength, 0.95 - 0.31 * strength),
        _rgb(hue, 0.20 + 0.60 * strength, 0.22 + 0.32 * strength),
    )


def ink(fill: Pair) -> Pair:
    """Returns the colour of text on that fill."""
    return _ink(fill[0]), _ink(fill[1])


def _ink(fill: str) -> str:
    red, green, blue = ((channel / 255) ** 2.2 for channel in bytes.fromhex(fill[1:]))
    return "#1b1510" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.18 else "#f6f3ef"


def _rgb(hue: float, saturation: float, lightness: float) -> str:
    channels = colorsys.hls_to_rgb(hue / 360, lightness, saturation)
    return "#" + bytes(round(channel * 255) for channel in channels).hex()
