"""The agent's HTTP routes."""

import base64
import hmac
import logging
import os
import re
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from ebpfprof import sudo
from ebpfprof.agent.metrics import Metrics
from ebpfprof.agent.peers import peer_uid
from ebpfprof.agent.settings import Address, is_loopback
from ebpfprof.agent.status import MAX_PULLS, Pull, Status
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.profile import pprof
from ebpfprof.profile.model import Sample

MAX_PULL_S = 600

_PULLED_KINDS = {"/debug/pprof/profile": "cpu", "/debug/pprof/offcpu": "offcpu"}
_DEFAULT_PULL_S = "30"
_MAX_CONNECTIONS = 64
_PATIENCE_S = 60
_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # as Prometheus wants it

_log = logging.getLogger(__name__)


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, address: Address, status: Status, metrics: Metrics) -> None:
        self.status = status
        self.metrics = metrics
        self.trusted_uids = {0, os.geteuid()}  # who may fetch profiles without a token
        if user := sudo.invoking_user():
            self.trusted_uids.add(user.uid)
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._places = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            reason = reason_of(error)
            raise ProfilerError(f"cannot listen on {address}: {reason}; choose another") from None
        _log.info("Listening on http://%s", Address(address.host, self.server_address[1]))
        # It never polls: it ends with the process.
        threading.Thread(target=self._accept_for_ever, name="listener", daemon=True).start()

    def _accept_for_ever(self) -> None:
        while self._places.acquire():
            try:
                self.process_request(*self.get_request())
            except (OSError, RuntimeError):  # no descriptor or thread to be had just now
                self._places.release()
                time.sleep(1)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A request failed.", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def do_GET(self) -> None:
        url, status = urlsplit(self.path), self.server.status
        if url.path == "/healthz":  # it tells nothing, and a kubelet has no token
            if trouble := status.trouble():
                self._say(HTTPStatus.SERVICE_UNAVAILABLE, f"not sampling: {trouble}")
            else:
                self._say(HTTPStatus.OK, "ok")
        elif status.listen_token and not self._has_token(status.listen_token):
            self._say(HTTPStatus.UNAUTHORIZED, "give the token, as a bearer token or a password")
        elif not status.listen_token and not self._names_loopback():
            self._say(HTTPStatus.FORBIDDEN, "without a token, ask for localhost or 127.0.0.1")
        elif url.path == "/metrics":
            self._answer(HTTPStatus.OK, self.server.metrics.text(), _TEXT)
        elif not status.listen_token and (refusal := self._refusal_of_profiles()):
            self._say(HTTPStatus.FORBIDDEN, refusal)
        elif (kind := _PULLED_KINDS.get(url.path)) in status.tallies:
            self._pull(str(kind), parse_qs(url.query).get("seconds", [_DEFAULT_PULL_S])[-1])
        else:
            routes = [path for path, kind in _PULLED_KINDS.items() if kind in status.tallies]
            self._say(HTTPStatus.NOT_FOUND, f"there are /metrics, /healthz, {', '.join(routes)}")

    def log_message(self, *_: object) -> None:
        """A request's line may hold a secret."""

    def _pull(self, kind: str, seconds: str) -> None:
        if (
            not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", seconds)
            or not 0 < float(seconds) <= MAX_PULL_S
        ):
            return self._say(HTTPStatus.BAD_REQUEST, f"give seconds above 0, up to {MAX_PULL_S}")
        status, pull = self.server.status, Pull(kind, float(seconds))
        if not status.request(pull):
            return self._say(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_PULLS} pulls are running; wait")
        if not self._sees_the_end_of(pull) or pull.ends_at is None:
            pull.is_over.set()
            return self._say(HTTPStatus.SERVICE_UNAVAILABLE, f"not sampling: {status.trouble()}")
        profile, shared = pull.gathering.profile(), tuple(status.window_labels.items())
        samples = [
            Sample(each.stack, each.values, each.labels + shared) for each in profile.samples
        ]
        body = b"".join(pprof.encode(profile._replace(samples=samples)))
        return self._answer(HTTPStatus.OK, body, "application/octet-stream")

    def _sees_the_end_of(self, pull: Pull) -> bool:
        """A client that has hung up gives its place back."""
        hangup = select.poll()
        hangup.register(self.connection, select.POLLRDHUP)
        deadline = time.monotonic() + pull.seconds + _PATIENCE_S
        while not pull.is_over.wait(1):
            if hangup.poll(0) or time.monotonic() > deadline:
                return False
        return True

    def _has_token(self, token: str) -> bool:
        """`go tool pprof` sends no header but the one for a password in its URL."""
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        offered = given.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered = base64.b64decode(offered).partition(b":")[2]
        return hmac.compare_digest(offered, token.encode())

    def _refusal_of_profiles(self) -> str:
        """Why this client gets none without a token. Empty if it does."""
        # A browser runs as a trusted user, but its pages could keep all the pulls busy.
        site = self.headers.get("Sec-Fetch-Site", "none")
        if "Origin" in self.headers or site not in ("none", "same-origin"):
            return "without a token, web pages cannot ask for profiles"
        if peer_uid(self.connection) not in self.server.trusted_uids:
            return (
                "without a token, profiles go only to root, the agent's user and the user who "
                "ran sudo: ask as one of them, or give the agent --listen-token-file"
            )
        return ""

    def _names_loopback(self) -> bool:
        """Or a web page could read us, under a name of its own that it points here."""
        with suppress(ValueError):
            return is_loopback(
                urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
            )
        return False

    def _say(self, code: HTTPStatus, text: str) -> None:
        self._answer(code, f"{text}\n".encode(), _TEXT)

    def _answer(self, code: HTTPStatus, body: bytes, content_type: str) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Go-Pprof", "1")  # makes pprof show the text of an error
        if code == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="ebpfprof"')
        self.end_headers()
        self.wfile.write(body)
