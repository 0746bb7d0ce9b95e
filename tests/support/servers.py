"""An HTTP server on loopback that misbehaves on request."""

import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def mock_server(answer):
    """`answer(request)` deals with each; `request.over` is set when the test has ended."""

    class Handler(BaseHTTPRequestHandler):
        over = threading.Event()

        def do_GET(self):
            server.asked.append(self.path)
            with suppress(ConnectionError):
                answer(self)

        def reply(self, body, status=200, size=None):
            self.send_response(status)
            if size != "no-content-length":
                self.send_header("Content-Length", str(size or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            Handler.over.set()
            server.shutdown()
