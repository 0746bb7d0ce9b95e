"""Names from debuginfod, which come after an image has been named and perhaps closed.

A download must not delay the reading of samples, nor keep a target's file open. So sites are
first named from what is on this host, and named again from the downloaded debug file alone.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from queue import SimpleQueue
from threading import Event, Thread

from ebpfprof import fs
from ebpfprof.binary.debug_files import DebugPath, DebugSearch, supplement_link
from ebpfprof.binary.debuginfod import Debuginfod
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.events import Mapped
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Line, Location
from ebpfprof.symbolize.symbolizer import Symbolizer
from ebpfprof.unwind.sites import Site


class _Waiting:
    """The sites of one build of a file."""

    def __init__(self, path: str, build_id: str, wanted: set[str]) -> None:
        self.path = path
        self.build_id = build_id
        self.wanted = wanted  # the build ids of its debug file, or of dwz's shared file
        self.locations: dict[int, Location] = {}  # by site number
        self.images: set[Image] = set()
        self.is_downloaded = False


class LateNames:
    """Once it is made, naming an image uses only the client's cache."""

    def __init__(self, search: DebugSearch, client: Debuginfod, with_lines: bool) -> None:
        self._search = search
        self._client = client
        self._with_lines = with_lines
        self._wanted: set[str] = set()  # since the last `remember`
        self._waiting: dict[tuple[str, str], _Waiting] = {}
        self._queue: SimpleQueue[_Waiting | None] = SimpleQueue()
        self._is_closed = Event()
        self._thread: Thread | None = None
        client.defer = lambda build_id, owner: self._wanted.add(build_id)

    def download_in_background(self) -> None:
        """From now on, each file as soon as it is wanted."""
        self._client.is_stopped = self._is_closed.is_set
        self._thread = Thread(target=self._download_queued, name="debuginfod", daemon=True)

    def remember(self, image: Image, sites: list[Site], locations: list[Location]) -> None:
        """Right after these sites have been named."""
        wanted, self._wanted = self._wanted, set()
        if image.tables is None:
            return
        key = (image.path, image.tables.elf.build_id)
        if wanted and key not in self._waiting:
            self._waiting[key] = _Waiting(*key, wanted)
            if self._thread:
                self._queue.put(self._waiting[key])
                if self._thread.ident is None:  # by now the signals that we wait for are blocked
                    self._thread.start()
        if waiting := self._waiting.get(key):
            waiting.images.add(image)
            with suppress(BadFileError, OSError):
                go = image.tables.go  # its names are better than DWARF's
                for site, location in zip(sites, locations, strict=True):
                    if go is None or go.function_at(site.address) is None:
                        waiting.locations[int(site.number)] = location

    def download_all(self) -> None:
        for waiting in self._waiting.values():
            self._download(waiting)

    def rename(
        self, by_site_number: list[Location], close_debug_files: Callable[[Image], None]
    ) -> list[tuple[Location, Location]]:
        """Replaces the locations whose files have been downloaded. Returns each old and new."""
        replaced = []
        for key in [key for key, waiting in self._waiting.items() if waiting.is_downloaded]:
            waiting = self._waiting.pop(key)
            for image in waiting.images:  # so that their next sites find the download
                close_debug_files(image)
            for number, old, new in self._renamed(waiting):
                if by_site_number[number : number + 1] == [old]:  # numbers are given out again
                    by_site_number[number] = new
                    replaced.append((old, new))
        self._wanted.clear()
        return replaced

    def close(self) -> None:
        """Waits for the thread, which removes its partial file from the cache."""
        self._is_closed.set()
        self._queue.put(None)
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _download_queued(self) -> None:
        while (waiting := self._queue.get()) and not self._is_closed.is_set():
            self._download(waiting)

    def _download(self, waiting: _Waiting) -> None:
        for build_id in dict.fromkeys([waiting.build_id, *waiting.wanted]):
            self._client.download(build_id, waiting.path)
        path = self._client.cached(waiting.build_id)
        if path and self._with_lines:
            with suppress(BadFileError, OSError), open(path, "rb") as file:
                if link := supplement_link(Elf(file.fileno())):
                    self._client.download(link.identity, waiting.path)
        waiting.is_downloaded = True

    def _renamed(self, waiting: _Waiting) -> Iterator[tuple[int, Location, Location]]:
        frames = self._frames_for(waiting)
        for number, old in waiting.locations.items() if frames else ():
            *inlined, outer = frames[old.address]
            # Only the program itself names PLT stubs, and bounds functions that have no symbol.
            if outer.function.system_name or outer.function.file:
                new = Location(outer.function, old.mapping, old.address, outer.number, (*inlined,))
                yield number, old, new

    def _frames_for(self, waiting: _Waiting) -> dict[int, list[Line]]:
        path = self._client.cached(waiting.build_id)
        fd = DebugPath(None, path).open() if path else None
        if fd is None:
            return {}
        try:
            tables = ElfTables(Elf(fd), self._search, None)
            if tables.elf.build_id != waiting.build_id:
                return {}
            image = Image(Mapped(0, 0, 0, 0, 0, 0, waiting.path), tables, is_unreadable=False)
            with closing(Symbolizer(image, self._with_lines)) as finder:
                return finder.frames_at([at.address for at in waiting.locations.values()])
        except (BadFileError, OSError):
            return {}
        finally:
            fs.close(fd)
