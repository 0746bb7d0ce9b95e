"""Names from debuginfod, which arrive after an image was symbolized and perhaps closed.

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
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.symbolize.symbolizer import Symbolizer
from ebpfprof.unwind.sites import Site


class _PendingFile:
    """One build of a file whose debug file is to be downloaded, with its sites."""

    def __init__(self, path: str, build_id: str, wanted: set[str]) -> None:
        self.path = path
        self.build_id = build_id
        self.wanted = wanted  # the build ids of its debug file, or of dwz's shared file
        self.locations: dict[int, Location] = {}  # by site number
        self.images: set[Image] = set()
        self.is_downloaded = False


class DebuginfodNames:
    """While one exists, symbolizing an image uses only the client's cache."""

    def __init__(self, search: DebugSearch, client: Debuginfod, with_lines: bool) -> None:
        self._search = search
        self._client = client
        self._with_lines = with_lines
        self._wanted: set[str] = set()  # since the last `remember`
        self._pending: dict[tuple[str, str], _PendingFile] = {}
        self._queue: SimpleQueue[_PendingFile | None] = SimpleQueue()
        self._is_closed = Event()
        self._thread: Thread | None = None
        client.defer = lambda build_id, owner: self._wanted.add(build_id)

    def download_in_background(self) -> None:
        """From now on, downloads each file as soon as it is wanted."""
        self._client.is_stopped = self._is_closed.is_set
        self._thread = Thread(target=self._download_queued, name="debuginfod", daemon=True)

    def remember(self, image: Image, sites: list[Site], locations: list[Location]) -> None:
        """Call it right after these sites were symbolized."""
        wanted, self._wanted = self._wanted, set()
        if image.tables is None:
            return
        key = (image.path, image.tables.elf.build_id)
        if wanted and key not in self._pending:
            self._pending[key] = _PendingFile(*key, wanted)
            if self._thread:
                self._queue.put(self._pending[key])
                if self._thread.ident is None:  # by now the signals that we wait for are blocked
                    self._thread.start()
        if pending := self._pending.get(key):
            pending.images.add(image)
            with suppress(BadFileError, OSError):
                table = image.tables.runtime_table  # its names are better than DWARF's
                for site, location in zip(sites, locations, strict=True):
                    if table is None or not table.covers(site.address):
                        pending.locations[int(site.number)] = location

    def download_all(self) -> None:
        for pending in self._pending.values():
            self._download(pending)

    def rename(
        self, locations: list[Location], close_debug_files: Callable[[Image], None]
    ) -> list[tuple[Location, Location]]:
        """Replaces the locations whose files have been downloaded. Returns each old and new."""
        replaced = []
        for key in [key for key, pending in self._pending.items() if pending.is_downloaded]:
            pending = self._pending.pop(key)
            for image in pending.images:  # so that their next sites find the download
                close_debug_files(image)
            for number, old, new in self._renamed(pending):
                if locations[number : number + 1] == [old]:  # site numbers are reused
                    locations[number] = new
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
        while (pending := self._queue.get()) and not self._is_closed.is_set():
            self._download(pending)

    def _download(self, pending: _PendingFile) -> None:
        for build_id in dict.fromkeys([pending.build_id, *pending.wanted]):
            self._client.download(build_id, pending.path)
        path = self._client.cached(pending.build_id)
        if path and self._with_lines:
            with suppress(BadFileError, OSError), open(path, "rb") as file:
                if link := supplement_link(Elf(file.fileno())):
                    self._client.download(link.identity, pending.path)
        pending.is_downloaded = True

    def _renamed(self, pending: _PendingFile) -> Iterator[tuple[int, Location, Location]]:
        frames = self._frames_for(pending)
        for number, old in pending.locations.items() if frames else ():
            *inlined, outer = frames[old.address]
            # Only the program itself names PLT stubs, and bounds functions that have no symbol.
            if outer.function.system_name or outer.function.file:
                new = Location(outer.function, old.mapping, old.address, outer.number, (*inlined,))
                yield number, old, new

    def _frames_for(self, pending: _PendingFile) -> dict[int, list[Line]]:
        path = self._client.cached(pending.build_id)
        fd = DebugPath(None, path).open() if path else None
        if fd is None:
            return {}
        try:
            tables = ElfTables(Elf(fd), self._search, None, read_runtime_table)
            if tables.elf.build_id != pending.build_id:
                return {}
            image = Image(Mapped(0, 0, 0, 0, 0, 0, pending.path), tables, is_unreadable=False)
            with closing(Symbolizer(image, self._with_lines)) as symbolizer:
                addresses = [at.address for at in pending.locations.values()]
                return symbolizer.symbolize(addresses).frames
        except (BadFileError, OSError):
            return {}
        finally:
            fs.close(fd)
