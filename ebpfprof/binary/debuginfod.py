"""Downloads debug files from debuginfod servers, into the cache of elfutils' own client."""

import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from os.path import basename, dirname, expanduser, isdir, join

from ebpfprof import sudo
from ebpfprof.binary.debug_files import supplement_identity
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.text import printable

DEFAULT_TIMEOUT_S = 90
DEFAULT_MAX_BYTES = 4 << 30
DEFAULT_MISS_S = 600

_MAX_BUILD_ID_DIGITS = 128
_MAX_FAILURES = 3  # in a row; a dead server would otherwise cost a timeout for each file
_MAX_HEADERS_BYTES = 1 << 20
_HEADER = re.compile(rb"([\w!#$%&'*+.^`|~-]+):[ \t]*([!-~\x80-\xff][\t -~\x80-\xff]*)")
# A recording blocks these. Its signal relay turns the first three into the last, STOP_REQUEST.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGRTMAX - 1}


class _Server:
    def __init__(self, url: str) -> None:
        self.url = url if "://" in url else f"http://{url}"
        self.name = self.url.rpartition("@")[2]  # without a password
        self.failures = 0
        self.paused_until = 0.0


class Debuginfod:
    """A debuginfod client. `words` are those of DEBUGINFOD_URLS."""

    def __init__(self, words: Sequence[str], log: Callable[[str], None]) -> None:
        # If set, `fetch` calls this instead of downloading.
        self.defer: Callable[[str, str], None] | None = None
        self.is_stopped: Callable[[], bool] = lambda: bool(signal.sigpending() & _STOP_SIGNALS)
        self._log: Callable[[str], None] = lambda line: log(printable(line))
        self._cache = _cache_folder()
        self._timeout_s = self._limit("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT_S)
        self._max_s = self._limit("DEBUGINFOD_MAXTIME", inf)
        self._max_bytes = self._limit("DEBUGINFOD_MAXSIZE", DEFAULT_MAX_BYTES)
        self._servers, self._signed_only = _parse_urls(words)
        # A recorded miss would stop elfutils from asking the servers that we skip.
        self._records_misses = not self._signed_only
        self._asked_at: dict[str, float] = {}

    def cached(self, build_id: str) -> str | None:
        """The path of the file, if it is in the cache."""
        with suppress(OSError):
            if build_id and os.stat(path := self._path(build_id)).st_size:
                return path
        return None

    def fetch(self, build_id: str, program: str) -> str | None:
        """The path of the file, downloaded if necessary. `program` is for messages."""
        if self.would_download(build_id):
            (self.defer or self.download)(build_id, program)
        return self.cached(build_id)

    def would_download(self, build_id: str) -> bool:
        is_recent = time.monotonic() - self._asked_at.get(build_id, -inf) < DEFAULT_MISS_S
        return (
            0 < len(build_id) <= _MAX_BUILD_ID_DIGITS
            and bool(self._usable_servers() or self._signed_only)
            and not (is_recent or self.cached(build_id) or self._is_miss(build_id))
        )

    def download(self, build_id: str, program: str) -> None:
        """Puts the file in the cache, unless it is there or was requested recently."""
        if not self.would_download(build_id):
            return
        while self._signed_only:
            self._log(
                f"Not asking {self._signed_only.pop(0).name}: ima:enforcing requires signatures, "
                "which ebpfprof cannot check. Fetch files with `debuginfod-find debuginfo FILE`, "
                "or use ima:ignore."
            )
        try:
            if self._usable_servers():
                self._try_servers(build_id, basename(program))
        except OSError as error:
            _pause(self._servers, DEFAULT_MISS_S)
            self._log(
                f"Cannot write to {self._cache} ({error.strerror}): set DEBUGINFOD_CACHE_PATH."
            )
        self._asked_at[build_id] = time.monotonic()

    def _usable_servers(self) -> list[_Server]:
        return [server for server in self._servers if server.paused_until <= time.monotonic()]

    def _try_servers(self, build_id: str, program: str) -> None:
        path = self._path(build_id)
        sudo.make_folders(self._cache, 0o700)
        sudo.make_folders(dirname(path), 0o700)
        partial = f"{path}.{os.urandom(6).hex()}"
        misses = 0
        for server in self._usable_servers():
            if server.paused_until == inf:
                break
            try:  # a new file for each, since an abandoned transfer may still write to its own
                with open(partial, "x+b", buffering=0) as file:
                    sudo.hand_over_empty(partial)
                    has_file = self._request(server, build_id, program, file.fileno())
                misses += has_file is False
                is_miss = self._records_misses and misses == len(self._servers)
                if has_file or is_miss:  # an empty file records the miss
                    os.replace(partial, path)
                    return
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial)

    def _request(self, server: _Server, build_id: str, program: str, fd: int) -> bool | None:
        """Whether the server has the file. None if it gave no usable answer."""
        from ebpfprof.binary import http  # noqa: PLC0415 - urllib3 is slow to import

        def progress(status: str) -> None:
            self._log(f"Debug info for {program} from {server.name}: {status}")

        url = f"{server.url}/buildid/{build_id}/debuginfo"
        limits = http.DownloadLimits(self._timeout_s, self._max_s, self._max_bytes, self.is_stopped)
        failures, server.failures = server.failures, 0
        try:
            if not http.download(url, self._headers(), fd, limits, progress):
                return False
        except http.TooLargeError:
            progress(f"over {self._max_bytes:,.0f} bytes; raise DEBUGINFOD_MAXSIZE to get it.")
            return None
        except http.StoppedError:
            _pause(self._servers, inf)
            self._log("Going on without further downloads.")
            return None
        except http.ServerError as error:
            progress(f"failed ({error}).")
            server.failures = failures + 1
            if server.failures >= _MAX_FAILURES:
                _pause([server], DEFAULT_MISS_S)
                self._log(
                    f"Not asking {server.name} for {DEFAULT_MISS_S // 60} minutes, after "
                    f"{server.failures} failures in a row: check DEBUGINFOD_URLS."
                )
            return None
        with suppress(BadFileError):
            elf = Elf(fd)
            if build_id in (elf.build_id, supplement_identity(elf)):
                return True
        progress("it sent another file, which was not used.")
        return None

    def _headers(self) -> dict[str, str]:
        """Read for each request, since tokens are renewed. Malformed lines are skipped."""
        path = os.environ.get("DEBUGINFOD_HEADERS_FILE")
        if not path:
            return {}
        try:
            with open(path, "rb") as file:
                lines = file.read(_MAX_HEADERS_BYTES).splitlines()
        except OSError as error:
            self._log(f"Cannot read {path} ({error.strerror}): check DEBUGINFOD_HEADERS_FILE.")
            return {}
        headers: dict[str, str] = {}
        for found in filter(None, map(_HEADER.fullmatch, lines)):
            name, value = found[1].decode().capitalize(), found[2].decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return headers

    def _is_miss(self, build_id: str) -> bool:
        lifetime = DEFAULT_MISS_S
        with suppress(OSError, ValueError), open(join(self._cache, "cache_miss_s"), "rb") as file:
            lifetime = int(file.read(32))
        with suppress(OSError):
            return time.time() - os.stat(self._path(build_id)).st_mtime < lifetime
        return False

    def _path(self, build_id: str) -> str:
        return join(self._cache, build_id, "debuginfo")

    def _limit(self, variable: str, default: float) -> float:
        """Zero or less means no limit."""
        try:
            value = float(os.environ.get(variable) or default)
        except ValueError:
            self._log(f"{variable} is not a number, and was ignored.")
            return default
        return value if value > 0 else inf


def _pause(servers: list[_Server], seconds: float) -> None:
    for server in servers:
        server.paused_until = time.monotonic() + seconds


def _parse_urls(words: Sequence[str]) -> tuple[list[_Server], list[_Server]]:
    """Returns the servers that may be asked, and those whose files need a signature.

    As in elfutils, a policy applies to the URLs after it, an unknown policy is ignored, and only
    the first occurrence of a URL counts.
    """
    is_enforced: dict[str, bool] = {}
    policy = "ima:ignore"
    for word in words:
        if word in ("ima:ignore", "ima:enforcing"):
            policy = word
        elif not word.startswith("ima:"):
            is_enforced.setdefault(word.rstrip("/"), policy == "ima:enforcing")
    return (
        [_Server(url) for url in is_enforced if not is_enforced[url]],
        [_Server(url) for url in is_enforced if is_enforced[url]],
    )


def _cache_folder() -> str:
    if chosen := os.environ.get("DEBUGINFOD_CACHE_PATH"):
        return chosen
    if isdir(legacy := expanduser("~/.debuginfod_client_cache")):
        return legacy
    return join(os.environ.get("XDG_CACHE_HOME") or expanduser("~/.cache"), "debuginfod_client")
