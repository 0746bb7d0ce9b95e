"""Spins under exactly 20 Python frames, on one of 64 paths that changes every 20 µs or so."""

import random

LEVELS = 18
BRANCHING = 6  # the innermost levels


def leaf(_depth: int, path: int) -> None:
    for _ in range(600):
        path = path ^ 1


def left(depth: int, path: int) -> None:
    CALLEES[depth][path >> depth & 1](depth - 1, path)


def right(depth: int, path: int) -> None:
    CALLEES[depth][path >> depth & 1](depth - 1, path)


CALLEES = [(leaf, leaf), *[(left, right)] * BRANCHING, *[(left, left)] * (LEVELS - BRANCHING - 1)]

print("ready", flush=True)
while True:
    left(LEVELS - 1, random.getrandbits(BRANCHING + 1))
