"""One download, with limits on its time and size.

A socket's timeout bounds neither a name lookup nor a server that sends a byte now and
then. So a thread does the transfer, and the caller watches the clock.
"""

import os
import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.client import HTTPException, HTTPMessage
from threading import Thread
from typing import IO, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from ebpfprof import __version__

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


def download(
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
