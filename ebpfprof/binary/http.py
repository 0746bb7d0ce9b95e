"""One download, with limits on its time and size.

urllib3's timeouts limit neither a name lookup nor a server that sends a byte now and then. So a
thread does the transfer, and the caller enforces the deadlines.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from http import HTTPStatus
from threading import Thread
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from ebpfprof import __version__

_BYTES_PER_TIMEOUT = 100_000  # what a server must send within each timeout, as in elfutils
_READ_BYTES = 256 << 10
_POLL_S = 0.05
_FIRST_PROGRESS_S = 2.0
_PROGRESS_EVERY_S = 5.0
_MAX_SOCKET_TIMEOUT_S = 1e6
_MAX_REDIRECTS = 10


class ServerError(Exception):
    """The server is unreachable, slow or broken."""


class TooLargeError(Exception):
    pass


class StoppedError(Exception):
    """The user has interrupted the download."""


class DownloadLimits(NamedTuple):
    timeout_s: float  # for each _BYTES_PER_TIMEOUT
    total_s: float
    size: float
    is_stopped: Callable[[], bool]


def download(
    url: str,
    headers: Mapping[str, str],
    fd: int,
    limits: DownloadLimits,
    progress: Callable[[str], None],
) -> bool:
    """Returns False if there is no such file. OSError means that `fd` could not be written."""
    transfer = _Transfer(url, headers, os.dup(fd), limits)
    transfer.start()
    try:
        _wait_for(transfer, limits, progress)
    finally:
        transfer.is_cancelled = True
    if isinstance(transfer.error, FileNotFoundError):
        return False
    if transfer.error:
        raise transfer.error
    progress(f"{_megabytes(transfer.received)}, done.")
    return True


class _Transfer(Thread):
    """Owns its descriptor, since it may still run after the caller has given up."""

    def __init__(
        self, url: str, headers: Mapping[str, str], fd: int, limits: DownloadLimits
    ) -> None:
        super().__init__(daemon=True)
        self._url, self._headers, self._fd, self._limits = url, headers, fd, limits
        self.is_cancelled = False
        self.size = 0  # if the server gives it
        self.received = 0
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            with ExitStack() as cleanup:
                cleanup.callback(os.close, self._fd)
                self._copy(self._open(cleanup))
        except (FileNotFoundError, TooLargeError, ServerError) as error:
            self.error = error
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            self.error = self.error or ServerError(_root_cause(error))

    def _open(self, cleanup: ExitStack) -> Callable[[int], bytes]:
        """Returns the function that reads the body."""
        url = urlsplit(self._url)
        if url.scheme == "file":  # elfutils accepts these too
            return cleanup.enter_context(open(unquote(url.path), "rb")).read
        credentials, _, host = url.netloc.rpartition("@")
        private = urllib3.HTTPHeaderDict(self._headers)
        private.update(urllib3.make_headers(basic_auth=_unquoted(credentials)))
        first = url = url._replace(netloc=host)
        # Followed here, since each hop needs its own choice of proxy.
        for _ in range(_MAX_REDIRECTS + 1):
            headers = urllib3.HTTPHeaderDict({"User-Agent": f"ebpfprof/{__version__}"})
            # The user's headers and password go only to the scheme, host and port they are for.
            headers.update(private if url[:2] == first[:2] else {})
            response = cleanup.enter_context(_pool_for(url.scheme, url.netloc)).request(
                "GET",
                url.geturl(),
                headers=headers,
                retries=False,
                redirect=False,
                timeout=min(self._limits.timeout_s + 1, _MAX_SOCKET_TIMEOUT_S),
                preload_content=False,
                decode_content=False,
                enforce_content_length=False,
            )
            cleanup.callback(response.close)
            if not (location := response.get_redirect_location()):
                break
            url = urlsplit(urljoin(url.geturl(), location))
        else:
            raise ServerError("too many redirects")
        if response.status == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ServerError(f"HTTP {response.status}")
        self.size = response.length_remaining or 0
        return response.read1

    def _copy(self, read: Callable[[int], bytes]) -> None:
        while not self.is_cancelled:
            if max(self.size, self.received) > self._limits.size:
                raise TooLargeError
            if not (data := read(_READ_BYTES)):
                break
            self.received += len(data)
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
            except OSError as error:
                self.error = error  # a local error, and not the server's
                return
        if self.received < self.size:
            raise ServerError("the response is incomplete")


def _pool_for(scheme: str, host: str) -> urllib3.PoolManager:
    """urllib3 does not read http_proxy, https_proxy and no_proxy by itself."""
    proxy = getproxies().get(scheme)
    if not proxy or proxy_bypass(host):
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    credentials = _unquoted(urlsplit(proxy).netloc.rpartition("@")[0])
    return urllib3.ProxyManager(
        proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=credentials)
    )


def _unquoted(credentials: str) -> str | None:
    return unquote(credentials, "latin-1") or None  # make_headers encodes as Latin-1


def _root_cause(error: BaseException) -> str:
    """urllib3 wraps a socket's error in several of its own."""
    for inner in (error.__cause__, *error.args):
        if isinstance(inner, BaseException):
            return _root_cause(inner)
    return getattr(error, "strerror", None) or str(error)[:80] or type(error).__name__


def _wait_for(transfer: _Transfer, limits: DownloadLimits, progress: Callable[[str], None]) -> None:
    began = time.monotonic()
    goal, deadline = _BYTES_PER_TIMEOUT, began + limits.timeout_s
    next_progress = began + _FIRST_PROGRESS_S
    while True:
        transfer.join(_POLL_S)
        if not transfer.is_alive():
            return
        if limits.is_stopped():
            raise StoppedError
        now, received = time.monotonic(), transfer.received
        if received >= goal:
            goal, deadline = received + _BYTES_PER_TIMEOUT, now + limits.timeout_s
        if now > min(deadline, began + limits.total_s):
            raise ServerError("timed out")
        if now > next_progress:
            next_progress = now + _PROGRESS_EVERY_S
            total = f" of {_megabytes(transfer.size)}" if transfer.size else ""
            progress(f"{_megabytes(received)}{total}..." if received else "waiting...")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
