"""Keeps files open and indexed from one window to the next, as far as there is room."""

from ebpfprof.process.images import Image
from ebpfprof.profile.model import Line
from ebpfprof.symbolize.frames import Symbolizer

_MAX_BYTES = 48 << 20


class SymbolizerCache:
    def __init__(self, with_lines: bool) -> None:
        self._with_lines = with_lines
        self._finders: dict[Image, Symbolizer] = {}  # the least lately used first

    def frames_at(self, image: Image, addresses: list[int]) -> dict[int, list[Line]]:
        finder = self._finders.pop(image, None)
        finder = self._finders[image] = finder or Symbolizer(image, self._with_lines, True)
        before = finder.footprint()
        frames = finder.frames_at(addresses)
        if finder.footprint() > before:
            self._make_room()
        return frames

    def remove(self, image: Image) -> None:
        if finder := self._finders.pop(image, None):
            finder.close()

    def clear(self) -> None:
        for image in list(self._finders):
            self.remove(image)

    def _make_room(self) -> None:
        excess = sum(finder.footprint() for finder in self._finders.values()) - _MAX_BYTES
        for image, finder in list(self._finders.items())[:-1]:
            if excess > 0:
                excess -= finder.footprint()
                self.remove(image)
