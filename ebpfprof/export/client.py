"""An HTTP client for one endpoint: credentials, TLS, and a limit on every wait and reply."""

import base64
import contextlib
import http.client
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlencode, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from ebpfprof import __version__
from ebpfprof.errors import ProfilerError
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import Reply, RetryError

_FAILURES = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, UnicodeError)
_READ_BYTES = 1 << 16
_EXCERPT_END = 200

# A connection is reused only within a burst of requests. If the server closes an idle one, the
# failure looks the same as a lost reply.
_MAX_IDLE_S = 1
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_MIN_SECRET_HEADER = 6  # redacting a value such as "1" would garble every message


class HttpClient:
    def __init__(self, endpoint: Endpoint, max_reply_bytes: int = 1 << 20) -> None:
        self._endpoint = endpoint
        self._max_reply_bytes = max_reply_bytes
        self._headers = _default_headers(endpoint)
        self._secrets = _secrets_of(endpoint)
        self._tls = _tls_context(endpoint)
        self._lock = threading.Lock()
        self._closed = False
        self._idle: list[tuple[HTTPConnection, float]] = []  # each with the time it became idle
        self._active_sockets: set[socket.socket] = set()  # duplicates, to interrupt requests with

    def post(
        self,
        path: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Reply:
        """Adds the credentials and the tenant. Raises RetryError if no reply comes.

        `path` is sent as given: see `Endpoint.route`. Secrets are redacted in error replies.
        """
        target = f"{path}?{urlencode(query)}" if query else path
        all_headers = self._headers.copy()
        all_headers.update(headers or {})
        try:
            with contextlib.ExitStack() as cleanup:
                connection = self._take_idle() or self._new_connection()
                cleanup.callback(connection.close)
                if connection.is_closed:
                    connection.connect()
                with self._deadline(connection):
                    # A server may refuse, and hang up, before it has read the body.
                    with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                        connection.request("POST", target, body, all_headers, preload_content=False)
                    reply = self._read(connection.getresponse())
                if reply.status < 300 and self._keep_idle(connection):
                    cleanup.pop_all()
                return reply
        except _FAILURES as error:
            raise RetryError(self.quote(self._explain(error))) from None

    def quote(self, text: str) -> str:
        """Makes text that may come from a server safe to log."""
        return excerpt(self._redacted(text.encode(errors="replace")))

    def close(self) -> None:
        """Also interrupts the requests that other threads are waiting for."""
        with self._lock:
            self._closed = True
            for duplicate in self._active_sockets:
                _shut_down(duplicate)
            while self._idle:
                self._idle.pop()[0].close()

    def _new_connection(self) -> HTTPConnection:
        address, timeout_s = urlsplit(self._endpoint.url), self._endpoint.timeout_s
        host = address.hostname or ""
        if self._tls:
            return HTTPSConnection(host, address.port, timeout=timeout_s, ssl_context=self._tls)
        return HTTPConnection(host, address.port, timeout=timeout_s)

    def _take_idle(self) -> HTTPConnection | None:
        with self._lock:
            while self._idle:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _MAX_IDLE_S and connection.is_connected:
                    return connection
                connection.close()
        return None

    def _keep_idle(self, connection: HTTPConnection) -> bool:
        with self._lock:
            if not self._closed:
                self._idle.append((connection, time.monotonic()))
            return not self._closed

    @contextlib.contextmanager
    def _deadline(self, connection: HTTPConnection) -> Iterator[None]:
        """A socket's timeout restarts with each byte, so a timer shuts the socket down instead."""
        assert connection.sock
        deadline = time.monotonic() + self._endpoint.timeout_s
        # http.client may close the original descriptor at any time.
        with socket.socket(fileno=socket.dup(connection.sock.fileno())) as duplicate:
            timer = threading.Timer(self._endpoint.timeout_s, _shut_down, [duplicate])
            timer.daemon = True
            timer.start()
            with self._lock:
                self._active_sockets.add(duplicate)
                if self._closed:
                    _shut_down(duplicate)
            try:
                yield
            except _FAILURES:
                if time.monotonic() < deadline:
                    raise
                raise TimeoutError from None
            finally:
                timer.cancel()
                timer.join()
                with self._lock:
                    self._active_sockets.remove(duplicate)
        if time.monotonic() >= deadline:  # a reply without a length looks complete after a shutdown
            raise TimeoutError

    def _read(self, response: urllib3.HTTPResponse) -> Reply:
        body = bytearray()
        with contextlib.closing(response):
            while len(body) <= self._max_reply_bytes and (more := response.read(_READ_BYTES)):
                body += more
        if response.status >= 300:
            text = self._redacted(bytes(body))[: self._max_reply_bytes]
            return Reply(response.status, response.headers, text)
        if len(body) > self._max_reply_bytes:
            # Sending it again cannot help, and may have it counted twice.
            reason = f"the reply is longer than {self._max_reply_bytes} bytes"
            raise RetryError(reason, max_attempts=1)
        return Reply(response.status, response.headers, bytes(body))

    def _redacted(self, text: bytes) -> bytes:
        for secret in self._secrets:
            text = text.replace(secret, b"[secret]")
        return text

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, urllib3.exceptions.HTTPError) and error.__cause__:
            return self._explain(error.__cause__)
        if isinstance(error, TimeoutError):
            return f"no answer within {self._endpoint.timeout_s:g} s"
        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = "for a private CA, give its file"
            return f"its certificate is not trusted: {error.verify_message.rstrip('.')}; {remedy}"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed: {(error.reason or str(error)).lower().replace('_', ' ')}"
        if isinstance(error, http.client.BadStatusLine) and not isinstance(error, OSError):
            return "the answer is not HTTP: check the port, and whether it expects https"
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def excerpt(text: bytes) -> str:
    """Shortens a server's text to one printable line. Keeps its end, which often has the cause."""
    line = " ".join(text.decode(errors="backslashreplace").split())
    if len(line) > 2 * _EXCERPT_END:
        line = f"{line[:_EXCERPT_END]}...{line[-_EXCERPT_END:]}"
    return "".join(character if character.isprintable() else "?" for character in line)


def _shut_down(duplicate: socket.socket) -> None:
    with contextlib.suppress(OSError):
        duplicate.shutdown(socket.SHUT_RDWR)


def _secrets_of(endpoint: Endpoint) -> list[bytes]:
    """Returns the secrets in the forms in which a server may echo them, longest first."""
    found = {value for value in endpoint.headers.values() if len(value) >= _MIN_SECRET_HEADER}
    credential = _default_headers(endpoint).get("Authorization", "").rpartition(" ")[2]
    found |= {endpoint.password, endpoint.token, credential}
    return sorted((os.fsencode(secret) for secret in found if secret), key=len, reverse=True)


def _default_headers(endpoint: Endpoint) -> urllib3.HTTPHeaderDict:
    headers = urllib3.HTTPHeaderDict({"User-Agent": f"ebpfprof/{__version__}"})
    if endpoint.token and (endpoint.user or endpoint.password):
        raise ProfilerError(f"{endpoint.name} has both a token and a user or password: give one")
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token}"
    elif endpoint.user or endpoint.password:
        pair = os.fsencode(f"{endpoint.user}:{endpoint.password}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    if endpoint.tenant:
        headers["X-Scope-OrgID"] = endpoint.tenant
    headers.update(endpoint.headers)
    # http.client would refuse these too, but with the secret in its message.
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ProfilerError(f"{endpoint.name}: a header's name has an invalid character")
        if not (value.isascii() and value.isprintable()):
            raise ProfilerError(f"{endpoint.name}: {name} must be one line of printable ASCII")
    return headers


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.url.startswith("https:"):
        if endpoint.ca_file or endpoint.cert_file or endpoint.key_file:
            remedy = f"write {endpoint.kind}+https://"
            raise ProfilerError(f"{endpoint.name} has files for TLS, but is plain HTTP: {remedy}")
        return None
    try:
        context = ssl.create_default_context(cafile=endpoint.ca_file or None)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProfilerError(f"cannot use the CA file {endpoint.ca_file}: {cause}") from None
    if endpoint.key_file and not endpoint.cert_file:
        raise ProfilerError(f"{endpoint.name} has a key file: give its certificate too")
    if endpoint.cert_file:
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(endpoint.cert_file, endpoint.key_file or None, password="")
        except OSError as error:
            files = " and ".join(filter(None, (endpoint.cert_file, endpoint.key_file)))
            wanted = "a PEM certificate and its own unencrypted key are needed"
            cause = wanted if isinstance(error, ssl.SSLError) else error.strerror
            raise ProfilerError(f"cannot use {files}: {cause}") from None
    return context
