"""A server for POST requests on loopback, whose next answers a test can dictate."""

import socket
import ssl
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from ebpfprof.export.endpoint import parse

from support.profiler import TIMEOUT_S
from support.tools import run


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict | None = None


class Server:
    """`script` holds answers, or functions of the request, that are used before `serve` is.

    The port is bound from the start, and refuses connections until `start`.
    """

    kind = "pyroscope"

    def __init__(self, tls=None, port=0):
        self.script, self.requests, self.crashes = deque(), [], []
        self.released = threading.Event()
        self._tls, self._started = tls, False
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.owner, self._http.request_queue_size = self, 64
        self._http.handle_error = lambda *_: self.crashes.append(traceback.format_exc())
        self._http.socket.bind(("127.0.0.1", port))
        self.port = self._http.socket.getsockname()[1]
        self.url = f"{self.kind}{'+https' if tls else ''}://127.0.0.1:{self.port}"

    def endpoint(self, path="", **settings):
        return parse(self.url + path)._replace(**{"timeout_s": TIMEOUT_S} | settings)

    def serve(self, request):
        return Answer(200)

    def hang(self, request):
        """For the script: no answer, ever."""
        self.released.wait()

    def start(self):
        if self._tls:
            self._http.socket = self._tls.wrap_socket(
                self._http.socket, server_side=True, do_handshake_on_connect=False
            )
        self._http.server_activate()
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self._started = True
        return self

    def stop(self):
        self.released.set()
        if self._started:
            self._http.shutdown()
        self._http.server_close()
        assert not self.crashes, self.crashes[0]

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    connection: socket.socket
    arrived_at: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        server, length = self.server.owner, int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        request = Request(self.path, self.headers, body, self.connection, time.monotonic())
        step = server.script.popleft() if server.script else server.serve
        server.requests.append(request)
        answer = step(request) if callable(step) else step
        if not isinstance(answer, Answer):
            self.close_connection = True
            return
        self.send_response_only(answer.status)
        for name, value in {"Content-Length": len(answer.body), **(answer.headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.body)


class PrivateCa:
    def __init__(self, folder):
        self._folder = folder
        self.file, self._key = self._make("ca", "keyUsage=keyCertSign")

    def issue(self, name, valid_for="IP:127.0.0.1"):
        """A certificate's file and its key's."""
        signer = ["-CA", self.file, "-CAkey", self._key, "-addext", "basicConstraints=CA:FALSE"]
        return self._make(name, f"subjectAltName={valid_for}", *signer)

    def server_context(self, valid_for="IP:127.0.0.1", wants_client=False):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.file)
        context.load_cert_chain(*self.issue("server", valid_for))
        context.verify_mode = ssl.CERT_REQUIRED if wants_client else ssl.CERT_NONE
        return context

    def _make(self, name, extension, *options):
        files = str(self._folder / f"{name}.pem"), str(self._folder / f"{name}.key")
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            files[1],
        ]
        subject = ["-subj", f"/CN={name}", "-addext", extension]
        run("openssl", "req", "-x509", *key, *subject, *options, "-out", files[0])
        return files
