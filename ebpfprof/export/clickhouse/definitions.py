"""Stacks and frames, each known by the hash of its body.

A stack's body is its frames' hashes, leaf first. A frame's is JSON:

    [path, build id, [name, system name, file, start line, line], ...]     innermost first

It has no address. Those of the kernel differ from host to host, and the others would tell
apart stacks that read the same.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from hashlib import blake2b
from struct import unpack

from ebpfprof.profile.model import Function, Line, Location, Mapping

HASH_BYTES = 8
_MOST_CACHED_FRAMES = 8192
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode
_MISSING = Function("[missing from the database]", "")

Fetch = Callable[[Collection[int]], Iterable[tuple[int, bytes]]]  # bodies, by their hashes


def hash_of(body: bytes) -> bytes:
    return blake2b(body, digest_size=HASH_BYTES).digest()


class Definer:
    def __init__(self) -> None:
        self.bodies: dict[bytes, bytes] = {}
        self._frame_hashes: dict[Location, bytes] = {}

    def define(self, stack: list[Location]) -> bytes:
        """The stack's hash."""
        known = self._frame_hashes
        body = b"".join([known.get(location) or self._define_frame(location) for location in stack])
        digest = hash_of(body)
        self.bodies[digest] = body
        return digest

    def _define_frame(self, location: Location) -> bytes:
        mapping = location.mapping
        digest, body = _frame(
            mapping.path if mapping else "",
            mapping.build_id if mapping else "",
            *[(*line.function, line.number) for line in location.inlined],
            (*location.function, location.line),
        )
        self._frame_hashes[location], self.bodies[digest] = digest, body
        return digest


@lru_cache(_MOST_CACHED_FRAMES)
def _frame(*fields: object) -> tuple[bytes, bytes]:
    body = _to_json(fields).encode()
    return hash_of(body), body


def stacks_of(hashes: list[int], fetch: Fetch) -> tuple[dict[int, list[Location]], list[Mapping]]:
    # There are millions of frames to look up, so one pass both finds and links them.
    frames: dict[int, Location] = defaultdict(lambda: Location(_MISSING, None, 0))
    stacks = {
        key: list(map(frames.__getitem__, unpack(f"<{len(body) // HASH_BYTES}Q", body)))
        for key, body in fetch(hashes)
    }
    mappings: dict[tuple[str, str], Mapping] = {}
    for key, body in fetch(frames):
        frame = frames[key]
        path, build_id, *inlined, outer = _from_json(body.decode())[0]
        frame.function, frame.line = Function(*outer[:4]), outer[4]
        if inlined:
            frame.inlined = tuple(Line(Function(*call[:4]), call[4]) for call in inlined)
        if path or build_id:
            if (path, build_id) not in mappings:
                mappings[path, build_id] = Mapping(path, 0, 0, 0, build_id)
            frame.mapping = mappings[path, build_id]
    missing = [Location(_MISSING, None, 0)]
    return {key: stacks.get(key, missing) for key in hashes}, list(mappings.values())
