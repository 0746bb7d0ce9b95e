"""Detects Ruby. Its frames are not read yet."""

from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, Warn


def detect(image: Image, warn: Warn) -> Attach | None:
    return None
