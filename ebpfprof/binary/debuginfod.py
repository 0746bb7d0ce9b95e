"""Debug files from debuginfod servers, in the cache that elfutils' own client keeps."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from os.path import basename, dirname, expanduser, isdir, join

from ebpfprof import sudo
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.links import supplement_identity
from ebpfprof.text import printable

DEFAULT_TIMEOUT_S = 90
DEFAULT_MAX_BYTES = 4 << 30
DEFAULT_MISS_S = 600

_MAX_BUILD_ID_DIGITS = 128


class _Server:
    def __init__(self, url: str, patience_s: float) -> None:
        self.url = url.rstrip("/")
        self.name = url.rpartition("@")[2]  # without a password
        self.patience_s = patience_s  # how much longer it may keep us waiting for nothing


class Debuginfod:
    def __init__(self, urls: Sequence[str], tell: Callable[[str], None]) -> None:
        self._say = tell
        self._cache = _cache_folder()
        self._timeout_s = self._setting("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT_S)
        self._max_s = self._setting("DEBUGINFOD_MAXTIME", float("inf"))
        self._max_bytes = self._setting("DEBUGINFOD_MAXSIZE", DEFAULT_MAX_BYTES)
        # elfutils also keeps settings in the list, such as ima:enforcing.
        urls = [url for url in dict.fromkeys(urls) if not url.startswith("ima:")]
        self._servers = [_Server(u if "://" in u else f"http://{u}", self._timeout_s) for u in urls]
        self._asked: set[str] = set()

    def cached(self, build_id: str) -> str | None:
        """Never waits for the network."""
        with suppress(OSError):
            if build_id and os.stat(path := self._path(build_id)).st_size:
                return path
        return None

    def fetch(self, build_id: str, owner: str) -> str | None:
        """`owner` is the file that it is wanted for."""
        if not 0 < len(build_id) <= _MAX_BUILD_ID_DIGITS:
            return None
        is_settled = build_id in self._asked or self.cached(build_id) or self._is_miss(build_id)
        if not is_settled and any(server.patience_s > 0 for server in self._servers):
            self._asked.add(build_id)
            try:
                self._download(build_id, basename(owner))
            except OSError as error:
                self._servers = []
                self._tell(
                    f"Cannot write to {self._cache} ({error.strerror}): set DEBUGINFOD_CACHE_PATH."
                )
        return self.cached(build_id)

    def _download(self, build_id: str, owner: str) -> None:
        path = self._path(build_id)
        sudo.make_folders(self._cache, 0o700)
        sudo.make_folders(dirname(path), 0o700)
        partial = f"{path}.{os.urandom(6).hex()}"
        misses = 0
        try:
            for server in (server for server in self._servers if server.patience_s > 0):
                with suppress(FileNotFoundError):
                    os.unlink(partial)  # a transfer that we gave up on may still write to it
                with open(partial, "x+b", buffering=0) as file:
                    sudo.hand_over_empty(partial)
                    has_it = self._ask(server, build_id, owner, file.fileno())
                misses += has_it is False
                if has_it or misses == len(self._servers):  # an empty file records the miss
                    os.replace(partial, path)
                    return
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)

    def _ask(self, server: _Server, build_id: str, owner: str, fd: int) -> bool | None:
        """Whether the server has the file; None if it gave no usable answer."""
        from ebpfprof.binary import download  # noqa: PLC0415 - HTTP is slow to import

        def progress(news: str) -> None:
            self._tell(f"Debug info for {owner} from {server.name}: {news}")

        url, began = f"{server.url}/buildid/{build_id}/debuginfo", time.monotonic()
        limits = download.Limits(server.patience_s, self._timeout_s, self._max_s, self._max_bytes)
        try:
            if not download.download(url, fd, limits, progress):
                server.patience_s -= time.monotonic() - began
                return False
        except download.TooLargeError:
            progress(f"over {self._max_bytes:,.0f} bytes; raise DEBUGINFOD_MAXSIZE to get it.")
            return None
        except download.StoppedError:
            for each in self._servers:
                each.patience_s = 0
            self._tell("Going on without further downloads.")
            return None
        except download.ServerError as error:
            server.patience_s = 0
            self._tell(f"Giving up on {server.name} ({error}): check DEBUGINFOD_URLS.")
            return None
        with suppress(BadFileError):
            if build_id in (Elf(fd).build_id, supplement_identity(Elf(fd))):
                return True
        progress("it sent another file, which was not used.")
        return None

    def _is_miss(self, build_id: str) -> bool:
        lifetime = DEFAULT_MISS_S
        with suppress(OSError, ValueError), open(join(self._cache, "cache_miss_s"), "rb") as file:
            lifetime = int(file.read(32))
        with suppress(OSError):
            return time.time() - os.stat(self._path(build_id)).st_mtime < lifetime
        return False

    def _tell(self, line: str) -> None:
        self._say(printable(line))

    def _path(self, build_id: str) -> str:
        return join(self._cache, build_id, "debuginfo")

    def _setting(self, name: str, default: float) -> float:
        """Zero or less means no limit."""
        try:
            value = float(os.environ.get(name) or default)
        except ValueError:
            self._tell(f"{name} is not a number, and was ignored.")
            return default
        return value if value > 0 else float("inf")


def _cache_folder() -> str:
    if chosen := os.environ.get("DEBUGINFOD_CACHE_PATH"):
        return chosen
    if isdir(former := expanduser("~/.debuginfod_client_cache")):
        return former
    return join(os.environ.get("XDG_CACHE_HOME") or expanduser("~/.cache"), "debuginfod_client")
