"""HTTP to one endpoint, with a bound on every wait and every reply."""

import base64
import contextlib
import http.client
import re
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import urlencode

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from ebpfprof import __version__
from ebpfprof.errors import ProfilerError
from ebpfprof.fleet.push.dialect import Reply, RetryError
from ebpfprof.fleet.push.endpoint import Endpoint

_FAILURES = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, UnicodeError)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_LONGEST_EXCERPT = 300
_READ_BYTES = 1 << 16


class HttpClient:
    """Each request has a connection of its own.

    Windows are seconds apart, and a connection that the server closes while idle fails in a way
    that cannot be told from a lost answer, after which a parcel may be counted twice.
    """

    def __init__(self, endpoint: Endpoint, max_reply_bytes: int = 1 << 20) -> None:
        self._endpoint = endpoint
        self._max_reply_bytes = max_reply_bytes
        self._headers = _headers(endpoint)
        self._tls = _tls(endpoint)
        self._closed = False
        self._lifelines: set[socket.socket] = set()

    def post(
        self,
        path: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Reply:
        """`path` is sent as given: see `Endpoint.route`. Secrets are blanked in error replies."""
        target = f"{path}?{urlencode(query)}" if query else path
        all_headers = urllib3.HTTPHeaderDict(self._headers)
        all_headers.update(headers or {})
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.connect()
                with self._deadline(connection):
                    # A server may refuse, and hang up, before it has read the body.
                    with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                        connection.request("POST", target, body, all_headers, preload_content=False)
                    return self._read(connection.getresponse())
        except _FAILURES as error:
            raise RetryError(excerpt(self._scrubbed(self._explain(error).encode()))) from None

    def close(self) -> None:
        """Also ends the requests that other threads are waiting for."""
        self._closed = True
        for lifeline in self._lifelines.copy():
            _cut(lifeline)

    def _connection(self) -> HTTPConnection:
        address = urllib3.util.parse_url(self._endpoint.url)
        host, timeout_s = (address.host or "").strip("[]"), self._endpoint.timeout_s
        if self._tls:
            return HTTPSConnection(host, address.port, timeout=timeout_s, ssl_context=self._tls)
        return HTTPConnection(host, address.port, timeout=timeout_s)

    @contextlib.contextmanager
    def _deadline(self, connection: HTTPConnection) -> Iterator[None]:
        """A socket's timeout starts afresh with each byte, so a timer cuts the line instead."""
        assert connection.sock
        # A descriptor of our own, since http.client closes the original when it pleases.
        with socket.socket(fileno=socket.dup(connection.sock.fileno())) as lifeline:
            expired = threading.Event()

            def expire() -> None:
                expired.set()
                _cut(lifeline)

            timer = threading.Timer(self._endpoint.timeout_s, expire)
            timer.daemon = True
            self._lifelines.add(lifeline)
            timer.start()
            try:
                if self._closed:
                    _cut(lifeline)
                yield
            except _FAILURES:
                if not expired.is_set():
                    raise
            finally:
                timer.cancel()
                timer.join()
                self._lifelines.discard(lifeline)
            # To a reply of no stated length, a cut looks like its end.
            if expired.is_set():
                raise TimeoutError
            if self._closed:
                raise ConnectionAbortedError("the request was called off")

    def _read(self, response: urllib3.HTTPResponse) -> Reply:
        succeeded = response.status < 300
        body = bytearray()
        with contextlib.closing(response):
            while len(body) <= self._max_reply_bytes and (more := response.read(_READ_BYTES)):
                body += more
        if not succeeded:
            text = self._scrubbed(bytes(body))[: self._max_reply_bytes]
            return Reply(response.status, response.headers, text)
        if len(body) > self._max_reply_bytes:
            # Sending it again cannot help, and may have it counted twice.
            reason = f"the reply is longer than {self._max_reply_bytes} bytes"
            raise RetryError(reason, most_attempts=1)
        return Reply(response.status, response.headers, bytes(body))

    def _scrubbed(self, text: bytes) -> bytes:
        endpoint = self._endpoint
        secrets = {endpoint.password, endpoint.token, *endpoint.headers.values()}
        secrets.add(self._headers.get("Authorization", "").rpartition(" ")[2])
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret.encode(), b"[secret]")
        return text

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, urllib3.exceptions.HTTPError) and error.__cause__:
            return self._explain(error.__cause__)
        if isinstance(error, TimeoutError):
            return f"no answer within {self._endpoint.timeout_s:g} s"
        if isinstance(error, ssl.SSLCertVerificationError):
            cure = "for a private CA, give its file"
            return f"its certificate is not trusted: {error.verify_message.rstrip('.')}; {cure}"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed: {(error.reason or str(error)).lower().replace('_', ' ')}"
        if isinstance(error, http.client.BadStatusLine) and not isinstance(error, OSError):
            return "the answer is not HTTP: check the port, and whether it expects https"
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def excerpt(text: bytes) -> str:
    """A server's words, as one short line that is safe on a terminal."""
    line = " ".join(text[: 8 * _LONGEST_EXCERPT].decode(errors="replace").split())
    line = "".join(character if character.isprintable() else "?" for character in line)
    return line if len(line) <= _LONGEST_EXCERPT else f"{line[:_LONGEST_EXCERPT]}..."


def _cut(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.shutdown(socket.SHUT_RDWR)


def _headers(endpoint: Endpoint) -> urllib3.HTTPHeaderDict:
    headers = urllib3.HTTPHeaderDict({"User-Agent": f"ebpfprof/{__version__}"})
    if endpoint.token and (endpoint.user or endpoint.password):
        raise ProfilerError(f"{endpoint.name} has both a token and a user or password: give one")
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token}"
    elif endpoint.user or endpoint.password:
        pair = f"{endpoint.user}:{endpoint.password}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    if endpoint.tenant:
        headers["X-Scope-OrgID"] = endpoint.tenant
    headers.update(endpoint.headers)
    # http.client would refuse these too, but with the secret in its message.
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ProfilerError(
                f"{endpoint.name}: a header's name has a space, a colon or the like"
            )
        if not (value.isascii() and value.isprintable()):
            raise ProfilerError(f"{endpoint.name}: {name} must be one line of printable ASCII")
    return headers


def _tls(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.url.startswith("https:"):
        if endpoint.ca_file or endpoint.cert_file or endpoint.key_file:
            cure = f"write {endpoint.kind}+https://"
            raise ProfilerError(f"{endpoint.name} has files for TLS, but is plain HTTP: {cure}")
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
