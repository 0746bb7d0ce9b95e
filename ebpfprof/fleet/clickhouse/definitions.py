"""Stacks and frames, each known by the hash of its body.

A stack's body is its frames' hashes, leaf first. A frame's is JSON:

    [path, build id, [name, system name, file, start line, line], ...]     innermost first

It has no address. Those of the kernel differ from host to host, and the others would tell
apart stacks that read the same.
"""

import json
from functools import lru_cache
from hashlib import blake2b
from struct import unpack

from ebpfprof.profile.model import Function, Line, Location, Mapping

HASH_BYTES = 8
_MOST_CACHED_FRAMES = 8192
_to_json = json.JSONEncoder(separators=(",", ":")).encode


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


def frame_hashes(stack_body: bytes) -> tuple[int, ...]:
    return unpack(f"<{len(stack_body) // HASH_BYTES}Q", stack_body)


def location_of(frame_body: bytes) -> Location:
    path, build_id, *calls = json.loads(frame_body.decode())
    *inlined, outer = [Line(Function(*call[:4]), call[4]) for call in calls]
    mapping = Mapping(path, 0, 0, 0, build_id) if path or build_id else None
    return Location(outer.function, mapping, 0, outer.number, tuple(inlined))
