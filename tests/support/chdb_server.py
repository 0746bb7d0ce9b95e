"""Today's ClickHouse is on PyPI as a library. This puts the HTTP that we use in front of it."""

import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from support.clickhouse import Node
from support.tools import REPOSITORY, skip_without


class Engine:
    def __init__(self, session, folder):
        self.session, self.rows = session, folder / "rows"

    def answer(self, parameters, content_type, body):
        statement = parameters.pop("query", None) or body.decode()
        parameters.pop("wait_end_of_query", None)  # an option of HTTP, not a setting
        for name, rows in form_files(content_type, body):
            columns, form = parameters.pop(f"{name}_structure"), parameters.pop(f"{name}_format")
            self.run(f"DROP TEMPORARY TABLE IF EXISTS {name}")
            self.run(f"CREATE TEMPORARY TABLE {name} ({columns})")
            self.insert(f"INSERT INTO {name} FORMAT {form}", rows)
        for name, value in parameters.items():
            self.run(f"SET {name} = '{value}'")
        if statement.startswith("INSERT") and " FORMAT " in statement:
            return self.insert(statement, body)
        text, _, form = statement.partition(" FORMAT ")
        return self.run(text, form or "TabSeparated")

    def insert(self, statement, rows):
        self.rows.write_bytes(rows)
        return self.run(statement.replace(" FORMAT ", f" FROM INFILE '{self.rows}' FORMAT "))

    def run(self, statement, form="TabSeparated"):
        result = self.session.query(statement, form)
        return result.bytes() if result is not None else b""


def form_files(content_type, body):
    if boundary := content_type.partition("boundary=")[2]:
        for part in body.split(f"--{boundary}".encode())[1:-1]:
            headers, _, content = part.partition(b"\r\n\r\n")
            yield headers.split(b'"')[1].decode(), content.removesuffix(b"\r\n")


def serve(folder):
    from chdb.session import Session  # noqa: PLC0415

    engine = Engine(Session(str(folder / "data")), folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            parameters = dict(parse_qsl(urlsplit(self.path).query))
            content_type = self.headers.get("Content-Type", "")
            try:
                status, reply = 200, engine.answer(parameters, content_type, body)
            except RuntimeError as error:
                status, reply = 500, str(error).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


@contextmanager
def chdb_node(folder):
    """In a process of its own, for the engine's threads and signal handlers never go away."""
    if not find_spec("chdb"):
        skip_without("chdb")
    command = [sys.executable, "-m", __name__, folder]
    with subprocess.Popen(command, cwd=REPOSITORY / "tests", stdout=subprocess.PIPE) as process:
        try:
            yield Node(folder, "127.0.0.1", int(process.stdout.readline()), None)
        finally:
            process.kill()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
