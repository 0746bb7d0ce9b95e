"""The agent's HTTP server: /healthz, /metrics, and profiles on request."""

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
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from ipaddress import IPv4Address, IPv6Address, ip_address
from struct import iter_unpack
from typing import Any, cast
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ebpfprof import sudo
from ebpfprof.agent.settings import ListenAddress, is_loopback
from ebpfprof.agent.sinks import Sinks
from ebpfprof.agent.status import MAX_PULLS, AgentStatus, Pull
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.profile import pprof
from ebpfprof.profile.model import Sample
from ebpfprof.store.window import KINDS

MAX_PULL_S = 600
_PULLED_KINDS = {f"/debug/pprof/{kind.pprof_route}": name for name, kind in KINDS.items()}
_DEFAULT_PULL_S = "30"
_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]*)?")
_MAX_CONNECTIONS = 64
_PULL_GRACE_S = 60
_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # Prometheus's text format
_Host = IPv4Address | IPv6Address
_LOOKUP_ATTEMPTS = 3  # a read of /proc/net can skip a row if the table changes
_Answer = tuple[HTTPStatus, str | bytes]  # text without its last newline, or a profile
_Rows = dict[tuple[str, ...], float]

_log = logging.getLogger(__name__)


class Metrics(Collector):
    def __init__(self, status: AgentStatus, sinks: Sinks) -> None:
        self._status = status
        self._sinks = sinks
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> str:
        return generate_latest(self._registry).decode().removesuffix("\n")

    def collect(self) -> Iterator[Metric]:
        status, kinds = self._status, self._status.counters.items()
        yield _gauge("sampling", "Whether samples are being taken.", not status.problem())
        yield _gauge("frequency_hertz", "The rate that the CPU budget allows.", status.hertz)
        yield _counter("cache_sheddings", "Drops of caches, to save memory.", status.cache_drops)
        yield _counter(
            "failed_reloads", "Reloads that kept the old settings.", status.failed_reloads
        )
        yield _counter("windows", "Windows completed.", {(k,): t.windows for k, t in kinds}, "kind")
        samples: _Rows = {(k,): t.outcomes.total() for k, t in kinds}
        yield _counter("samples", "Samples unwound.", samples, "kind")
        outcomes: _Rows = {(k, name): n for k, t in kinds for name, n in t.outcomes.items()}
        yield _counter("stacks", "Samples by how unwinding ended.", outcomes, "kind", "unwind")
        losses: _Rows = {(k, what): n for k, t in kinds for what, n in t.lost.items()}
        yield _counter("lost", "What the kernel could not deliver.", losses, "kind", "what")

        if store := self._sinks.store:
            written, failed, size = store.counts()
            windows: _Rows = {("written",): written, ("failed",): failed}
            yield _counter("store_windows", "Windows by result.", windows, "result")
            yield _gauge("store_bytes", "The store's size.", size)
        pushed = {name: pusher.counts() for name, pusher in self._sinks.pushers.items()}
        batches: _Rows = {
            (name, result): getattr(counts, result)
            for name, counts in pushed.items()
            for result in ("sent", "retried", "rejected", "dropped")
        }
        yield _counter("push_parcels", "Requests by result.", batches, "destination", "result")
        queued: _Rows = {(name,): counts.queued for name, counts in pushed.items()}
        yield _gauge("push_queue_parcels", "Requests that wait.", queued, "destination")
        sizes: _Rows = {(name,): counts.queued_bytes for name, counts in pushed.items()}
        yield _gauge(
            "push_queue_bytes", "The size of the requests that wait.", sizes, "destination"
        )


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, address: ListenAddress, status: AgentStatus, sinks: Sinks) -> None:
        self.status = status
        self.metrics = Metrics(status, sinks)
        self.trusted_uids = {0, os.geteuid()}  # who may fetch profiles without a token
        if user := sudo.invoking_user():
            self.trusted_uids.add(user.uid)
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._slots = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            reason = reason_of(error)
            raise ProfilerError(f"cannot listen on {address}: {reason}; choose another") from None
        _log.info("Listening on http://%s", ListenAddress(address.host, self.server_address[1]))
        # Not serve_forever, which polls. The thread ends with the process.
        threading.Thread(target=self._accept_forever, name="listener", daemon=True).start()

    def _accept_forever(self) -> None:
        while self._slots.acquire():
            try:
                self.process_request(*self.get_request())
            except (OSError, RuntimeError):  # out of descriptors or threads for the moment
                self._slots.release()
                time.sleep(1)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A request failed.", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def do_GET(self) -> None:
        code, answer = self._answer()
        is_text = isinstance(answer, str)
        body = answer.encode() + b"\n" if isinstance(answer, str) else answer
        self.send_response(code)
        self.send_header("Content-Type", _TEXT if is_text else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Go-Pprof", "1")  # makes pprof show the text of an error
        if code == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="ebpfprof"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Logs nothing, since a request line may hold a secret."""

    def _answer(self) -> _Answer:
        url, status = urlsplit(self.path), self.server.status
        if url.path == "/healthz":  # reveals nothing, and a kubelet has no token
            if problem := status.problem():
                return HTTPStatus.SERVICE_UNAVAILABLE, f"not sampling: {problem}"
            return HTTPStatus.OK, "ok"
        if status.listen_token and not self._has_token(status.listen_token):
            return HTTPStatus.UNAUTHORIZED, "give the token, as a bearer token or a password"
        if not status.listen_token and not self._is_host_loopback():
            return HTTPStatus.FORBIDDEN, "without a token, ask for localhost or 127.0.0.1"
        if url.path == "/metrics":
            return HTTPStatus.OK, self.server.metrics.text()
        if not status.listen_token and (refusal := self._profile_refusal()):
            return HTTPStatus.FORBIDDEN, refusal
        kinds = {path: kind for path, kind in _PULLED_KINDS.items() if kind in status.counters}
        if url.path not in kinds:
            return HTTPStatus.NOT_FOUND, f"there are /metrics, /healthz, {', '.join(kinds)}"
        seconds = parse_qs(url.query).get("seconds", [_DEFAULT_PULL_S])[-1]
        if not _SECONDS.fullmatch(seconds) or not 0 < float(seconds) <= MAX_PULL_S:
            return HTTPStatus.BAD_REQUEST, f"give seconds above 0, up to {MAX_PULL_S}"
        return self._pull(Pull(kinds[url.path], float(seconds)))

    def _pull(self, pull: Pull) -> _Answer:
        status = self.server.status
        if not status.add_pull(pull):
            return HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_PULLS} pulls are running; wait"
        if not self._wait_for(pull) or pull.ends_at is None:
            pull.is_done.set()
            return HTTPStatus.SERVICE_UNAVAILABLE, f"not sampling: {status.problem()}"
        profile, shared = pull.total.profile(), tuple(status.window_labels.items())
        samples = [Sample(s.stack, s.values, s.labels + shared) for s in profile.samples]
        return HTTPStatus.OK, b"".join(pprof.encode(profile._replace(samples=samples)))

    def _wait_for(self, pull: Pull) -> bool:
        """Returns False on a timeout, or if the client hangs up, which frees its slot."""
        hangup = select.poll()
        hangup.register(self.connection, select.POLLRDHUP)
        deadline = time.monotonic() + pull.seconds + _PULL_GRACE_S
        while not pull.is_done.wait(1):
            if hangup.poll(0) or time.monotonic() > deadline:
                return False
        return True

    def _has_token(self, token: str) -> bool:
        """Also accepts it as a password: `go tool pprof` can send only the one in its URL."""
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        offered = given.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered = base64.b64decode(offered).partition(b":")[2]
        return hmac.compare_digest(offered, token.encode())

    def _profile_refusal(self) -> str:
        """Returns why this client gets no profile without a token, or an empty string."""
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

    def _is_host_loopback(self) -> bool:
        """Prevents DNS rebinding, where a web page points its own name at this address."""
        with suppress(ValueError):
            host = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname
            return is_loopback(host or "")
        return False


def peer_uid(connection: socket.socket) -> int | None:
    """Returns the user at the other end, or None if the peer is remote, closed or ambiguous.

    TCP has no SO_PEERCRED, and sock_diag needs AF_NETLINK, which the systemd unit forbids. So the
    peer's socket is looked up in /proc/net.
    """
    with suppress(OSError):
        for _ in range(_LOOKUP_ATTEMPTS):
            if uids := set(_socket_uids(connection.getpeername(), connection.getsockname())):
                return uids.pop() if len(uids) == 1 else None
    return None


def _socket_uids(local: tuple[str, int], remote: tuple[str, int]) -> Iterator[int]:
    """Searches both tables, since an IPv6 socket can connect to an IPv4 address."""
    ends = [(_host(end[0]), end[1]) for end in (local, remote)]
    tables = {"tcp6": [(_as_ipv6(host), port) for host, port in ends]}
    if all(host.version == 4 for host, _ in ends):
        tables["tcp"] = ends
    for table, its_ends in tables.items():
        wanted = " {} {} ".format(*(_proc_net_text(*end) for end in its_ends)).encode()
        with suppress(FileNotFoundError), open(f"/proc/self/net/{table}", "rb") as file:
            for row in (line.split() for line in file if wanted in line):
                if int(row[9]):  # a closed socket has no inode, and can be listed as root's
                    yield int(row[7])


def _host(text: str) -> _Host:
    host = ip_address(text)
    return host.ipv4_mapped or host if isinstance(host, IPv6Address) else host


def _as_ipv6(host: _Host) -> _Host:
    return IPv6Address(f"::ffff:{host}") if host.version == 4 else host


def _proc_net_text(host: _Host, port: int) -> str:
    """The kernel prints an address as 32-bit words in its own byte order."""
    return "".join(f"{word:08X}" for (word,) in iter_unpack("=I", host.packed)) + f":{port:04X}"


def _metric(family: Any, name: str, meaning: str, rows: _Rows | float, *labels: str) -> Metric:
    metric = family(f"ebpfprof_{name}", meaning, labels=labels)
    for values, number in (rows if isinstance(rows, dict) else {(): rows}).items():
        metric.add_metric(values, number)
    return cast(Metric, metric)


_counter, _gauge = partial(_metric, CounterMetricFamily), partial(_metric, GaugeMetricFamily)
