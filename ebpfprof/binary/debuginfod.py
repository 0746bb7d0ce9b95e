"""Debug files from debuginfod servers, in the cache that elfutils' own client keeps."""

import os
import re
import signal
import time
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPMessage
from math import inf
from os.path import basename, dirname, expanduser, isdir, join
from threading import Thread
from typing import IO, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from ebpfprof import __version__, sudo
from ebpfprof.binary.debug_files import supplement_identity
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.text import printable

DEFAULT_TIMEOUT_S = 90
DEFAULT_MAX_BYTES = 4 << 30
DEFAULT_MISS_S = 600

_MAX_BUILD_ID_DIGITS = 128
_MAX_FAILURES = 3  # of one server in a row; else a dead one would cost a timeout for each file
_MAX_HEADERS_BYTES = 1 << 20
_HEADER = re.compile(rb"([\w!#$%&'*+.^`|~-]+):[ \t]*([!-~\x80-\xff][\t -~\x80-\xff]*)")
# A recording blocks them. The last is cli.signals.STOP_REQUEST, which the relay turns them into.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGRTMAX - 1}


class _Server:
    def __init__(self, url: str) -> None:
        self.url = url if "://" in url else f"http://{url}"
        self.name = self.url.rpartition("@")[2]  # without a password
        self.failures = 0
        self.paused_until = 0.0


class Debuginfod:
    def __init__(self, words: Sequence[str], tell: Callable[[str], None]) -> None:
        # If set, `fetch` downloads nothing and passes its arguments on to this.
        self.defer: Callable[[str, str], None] | None = None
        self.is_stopped: Callable[[], bool] = lambda: bool(signal.sigpending() & _STOP_SIGNALS)
        self._say = tell
        self._cache = _cache_folder()
        self._timeout_s = self._setting("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT_S)
        self._max_s = self._setting("DEBUGINFOD_MAXTIME", inf)
        self._max_bytes = self._setting("DEBUGINFOD_MAXSIZE", DEFAULT_MAX_BYTES)
        self._servers, self._signed_only = _servers_in(words)
        # Our miss would keep elfutils from asking the servers that we have left out.
        self._records_misses = not self._signed_only
        self._asked_at: dict[str, float] = {}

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
        if self.defer is None:
            self.download(build_id, owner)
        elif self.would_download(build_id):
            self.defer(build_id, owner)
        return self.cached(build_id)

    def would_download(self, build_id: str) -> bool:
        is_recent = time.monotonic() - self._asked_at.get(build_id, -inf) < DEFAULT_MISS_S
        return (
            0 < len(build_id) <= _MAX_BUILD_ID_DIGITS
            and bool(self._usable_servers() or self._signed_only)
            and not (is_recent or self.cached(build_id) or self._is_miss(build_id))
        )

    def debuginfod(self, build_id: str, owner: str) -> None:
        """Into the cache, unless it is there or has been asked for lately."""
        if not self.would_download(build_id):
            return
        self._tell_of_signatures()
        try:
            if self._usable_servers():
                self._download(build_id, basename(owner))
        except OSError as error:
            self._pause(self._servers, DEFAULT_MISS_S)
            self._tell(
                f"Cannot write to {self._cache} ({error.strerror}): set DEBUGINFOD_CACHE_PATH."
            )
        self._asked_at[build_id] = time.monotonic()

    def _usable_servers(self) -> list[_Server]:
        return [server for server in self._servers if server.paused_until <= time.monotonic()]

    def _pause(self, servers: list[_Server], seconds: float) -> None:
        for server in servers:
            server.paused_until = time.monotonic() + seconds

    def _tell_of_signatures(self) -> None:
        while self._signed_only:
            server = self._signed_only.pop(0)
            self._tell(
                f"Not asking {server.name}: ima:enforcing wants signatures, which ebpfprof cannot "
                "check. Fetch files with `debuginfod-find debuginfo FILE`, or use ima:ignore."
            )

    def _download(self, build_id: str, owner: str) -> None:
        path = self._path(build_id)
        sudo.make_folders(self._cache, 0o700)
        sudo.make_folders(dirname(path), 0o700)
        partial = f"{path}.{os.urandom(6).hex()}"
        misses = 0
        try:
            for server in self._usable_servers():
                if server.paused_until == inf:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(partial)  # a transfer that we gave up on may still write to it
                with open(partial, "x+b", buffering=0) as file:
                    sudo.hand_over_empty(partial)
                    has_it = self._ask(server, build_id, owner, file.fileno())
                misses += has_it is False
                is_miss = self._records_misses and misses == len(self._servers)
                if has_it or is_miss:  # an empty file records the miss
                    os.replace(partial, path)
                    return
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)

    def _ask(self, server: _Server, build_id: str, owner: str, fd: int) -> bool | None:
        """Whether the server has the file; None if it gave no usable answer."""

        def progress(news: str) -> None:
            self._tell(f"Debug info for {owner} from {server.name}: {news}")

        url = f"{server.url}/buildid/{build_id}/debuginfo"
        limits = debuginfod.Limits(self._timeout_s, self._max_s, self._max_bytes, self.is_stopped)
        failures, server.failures = server.failures, 0
        try:
            if not debuginfod.download(url, self._headers(), fd, limits, progress):
                return False
        except debuginfod.TooLargeError:
            progress(f"over {self._max_bytes:,.0f} bytes; raise DEBUGINFOD_MAXSIZE to get it.")
            return None
        except debuginfod.StoppedError:
            self._pause(self._servers, inf)
            self._tell("Going on without further downloads.")
            return None
        except debuginfod.ServerError as error:
            progress(f"failed ({error}).")
            server.failures = failures + 1
            if server.failures >= _MAX_FAILURES:
                self._pause([server], DEFAULT_MISS_S)
                self._tell(
                    f"Not asking {server.name} for {DEFAULT_MISS_S // 60} minutes, after "
                    f"{server.failures} failures in a row: check DEBUGINFOD_URLS."
                )
            return None
        with suppress(BadFileError):
            if build_id in (Elf(fd).build_id, supplement_identity(Elf(fd))):
                return True
        progress("it sent another file, which was not used.")
        return None

    def _headers(self) -> dict[str, str]:
        """Read for each request, since tokens are renewed. Lines that are no header are skipped."""
        path = os.environ.get("DEBUGINFOD_HEADERS_FILE")
        if not path:
            return {}
        try:
            with open(path, "rb") as file:
                lines = file.read(_MAX_HEADERS_BYTES).splitlines()
        except OSError as error:
            self._tell(f"Cannot read {path} ({error.strerror}): check DEBUGINFOD_HEADERS_FILE.")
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
        return value if value > 0 else inf


def _servers_in(words: Sequence[str]) -> tuple[list[_Server], list[_Server]]:
    """Those that may be asked, and those whose files need a signature.

    As for elfutils, a policy holds for the URLs after it, an unknown one changes nothing,
    and a URL counts where it first stands.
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
    if isdir(former := expanduser("~/.debuginfod_client_cache")):
        return former
    return join(os.environ.get("XDG_CACHE_HOME") or expanduser("~/.cache"), "debuginfod_client")


# MERGED: One download, with limits on its time and size.
#
# A socket's timeout bounds neither a name lookup nor a server that sends a byte now and
# then. So a thread does the transfer, and the caller watches the clock.


_OWN_HEADERS = {"User-Agent": f"ebpfprof/{__version__}"}
_STRIDE_BYTES = 100_000  # what a server has to send within each timeout, as for elfutils
_READ_BYTES = 256 << 10
_LOOK_EVERY_S = 0.05
_FIRST_NEWS_S = 2.0
_NEWS_EVERY_S = 5.0
_MAX_SOCKET_TIMEOUT_S = 1e6


class ServerError(Exception):
    """It is dead, slow or broken."""


class TooLargeError(Exception):
    pass


class StoppedError(Exception):
    """The user will wait no longer."""


class Limits(NamedTuple):
    stride_s: float
    total_s: float
    size: float
    is_stopped: Callable[[], bool]


def debuginfod(
    url: str, headers: Mapping[str, str], fd: int, limits: Limits, progress: Callable[[str], None]
) -> bool:
    """False if there is no such file. OSError means that `fd` could not be written."""
    transfer = _Transfer(url, headers, os.dup(fd), limits)
    transfer.start()
    try:
        _watch(transfer, limits, progress)
    finally:
        transfer.is_wanted = False
    if transfer.error:
        raise transfer.error
    if transfer.exists:
        progress(f"{_megabytes(transfer.received)}, done.")
    return transfer.exists


class _Transfer(Thread):
    """Owns its descriptor, since it may outlive the caller's interest."""

    def __init__(self, url: str, headers: Mapping[str, str], fd: int, limits: Limits) -> None:
        super().__init__(daemon=True)
        self._url, self._headers, self._fd, self._limits = url, headers, fd, limits
        self.is_wanted = True
        self.exists = True
        self.size = 0  # if the server says
        self.received = 0
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._copy()
        except TooLargeError as error:
            self.error = error
        except HTTPError as error:
            error.close()
            if error.code == HTTPStatus.NOT_FOUND:
                self.exists = False
            else:
                self.error = ServerError(f"HTTP {error.code}")
        except URLError as error:
            if isinstance(error.reason, FileNotFoundError):  # file://
                self.exists = False
            else:
                self.error = ServerError(getattr(error.reason, "strerror", None) or error.reason)
        except (OSError, HTTPException, ValueError) as error:
            self.error = self.error or ServerError(str(error)[:80] or type(error).__name__)
        finally:
            os.close(self._fd)

    def _copy(self) -> None:
        request = _request_for(self._url, self._headers)
        timeout = min(self._limits.stride_s + 1, _MAX_SOCKET_TIMEOUT_S)
        with build_opener(_Redirects).open(request, timeout=timeout) as response:
            self.size = int(response.headers.get("Content-Length") or 0)
            while self.is_wanted and max(self.size, self.received) <= self._limits.size:
                data = response.read1(_READ_BYTES)
                if not data:
                    break
                self._write(data)
        if max(self.size, self.received) > self._limits.size:
            raise TooLargeError
        if self.received < self.size:
            raise HTTPException("it broke off")

    def _write(self, data: bytes) -> None:
        self.received += len(data)
        try:
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            self.error = error  # ours, and not the server's
            raise


class _Redirects(HTTPRedirectHandler):
    """The user's headers and password go only to the scheme, host and port that they were for."""

    def redirect_request(
        self, req: Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> Request | None:
        redirected = super().redirect_request(req, fp, code, msg, headers, newurl)
        if redirected and urlsplit(newurl)[:2] != urlsplit(req.full_url)[:2]:
            redirected.headers = dict(_OWN_HEADERS)
        return redirected


def _request_for(url: str, headers: Mapping[str, str]) -> Request:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = Request(
        parts._replace(netloc=host).geturl() if credentials else url,
        headers={**_OWN_HEADERS, **headers},
    )
    if credentials:
        encoded = b64encode(unquote_to_bytes(credentials)).decode()
        request.add_header("Authorization", f"Basic {encoded}")
    return request


def _watch(transfer: _Transfer, limits: Limits, progress: Callable[[str], None]) -> None:
    began = time.monotonic()
    goal, deadline, next_news = _STRIDE_BYTES, began + limits.stride_s, began + _FIRST_NEWS_S
    while True:
        transfer.join(_LOOK_EVERY_S)
        if not transfer.is_alive():
            return
        if limits.is_stopped():
            raise StoppedError
        now, received = time.monotonic(), transfer.received
        if received >= goal:
            goal, deadline = received + _STRIDE_BYTES, now + limits.stride_s
        if now > min(deadline, began + limits.total_s):
            raise ServerError("timed out")
        if now > next_news:
            next_news = now + _NEWS_EVERY_S
            of_all = f" of {_megabytes(transfer.size)}" if transfer.size else ""
            progress(f"{_megabytes(received)}{of_all}..." if received else "waiting...")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
