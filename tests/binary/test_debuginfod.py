"""The debuginfod client, against servers on loopback that misbehave."""

import socket
from contextlib import ExitStack

import pytest

from ebpfprof.binary.debug_files import DebugSearch

from support.debug_forms import BUILD_ID, TRUTH, compiled, separate
from support.naming import frames_in
from support.servers import mock_server
from support.synthetic import BASE, SP, Process
from support.tools import symbols_of


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A stripped program, an address in it, and its debug file's content."""
    program = compiled(tmp_path_factory.mktemp("served"), "-fno-asynchronous-unwind-tables")
    start, size = symbols_of(program)["leaf"]
    return program, start + size - 1, separate(program, program.with_name("debug")).read_bytes()


class Client(ExitStack):
    def __init__(self, built, cache, monkeypatch):
        super().__init__()
        self.program, self.address, self.debug_file = built
        self.cache, self.set, self.messages = cache, monkeypatch.setenv, []
        self.entry = cache / BUILD_ID / "debuginfo"
        self.set("DEBUGINFOD_CACHE_PATH", str(cache))

    def serve(self, *answers):
        servers = [self.enter_context(mock_server(answer)) for answer in answers]
        self.set("DEBUGINFOD_URLS", " ".join(server.url for server in servers))
        return servers

    def sends_the_file(self, request):
        request.reply(self.debug_file)

    def search(self):
        return DebugSearch([], self.messages.append)

    def gets_names(self, search=None):
        [frames] = frames_in(self.program, [self.address], search or self.search())
        assert frames[-1][0] == "leaf" or frames[-1][0].startswith("program+")
        return frames == list(reversed(TRUTH[-3:]))

    def cached(self):
        return {path: path.stat().st_size for path in self.cache.rglob("*") if path.is_file()}


@pytest.fixture
def client(built, tmp_path, monkeypatch):
    with Client(built, tmp_path / "cache", monkeypatch) as client:
        yield client


def not_found(request):
    request.reply(b"", 404)


def is_silent(request):
    request.over.wait()


def trickles_its_header(request):
    request.wfile.write(b"HTTP/1.0 200 OK\r\nServer: ")
    while not request.over.wait(0.02):
        request.wfile.write(b"x")


def trickles_its_body(request):
    request.reply(b"", size=10**6)
    while not request.over.wait(0.02):
        request.wfile.write(b"x")


def test_it_is_disabled_without_urls(client):
    assert not client.search().may_download
    assert not client.gets_names()
    assert not client.cache.exists()


def test_a_file_is_downloaded_once(client):
    first, second = client.serve(not_found, client.sends_the_file)
    assert client.search().may_download
    assert client.gets_names()
    assert client.gets_names()
    assert first.asked == second.asked == [f"/buildid/{BUILD_ID}/debuginfo"]
    assert client.cached() == {client.entry: len(client.debug_file)}
    assert client.messages[-1] == f"Debug info for program from {second.url}: 0.0 MB, done."


def test_a_miss_is_remembered_for_a_while(client):
    [server] = client.serve(not_found)
    assert not client.gets_names()
    assert not client.gets_names()
    assert (len(server.asked), client.cached()) == (1, {client.entry: 0})
    client.serve(client.sends_the_file)
    (client.cache / "cache_miss_s").write_text("0\n")
    assert client.gets_names()


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (is_silent, "timed out"),
        (trickles_its_header, "timed out"),
        (trickles_its_body, "timed out"),
        (lambda request: request.reply(b"", 503), "HTTP 503"),
        (lambda request: request.reply(b"\x7fELF", size=1000), "the response is incomplete"),
        (lambda request: request.wfile.write(b"\x1b[2J\n"), "\\x1b[2J"),
    ],
)
def test_a_server_that_keeps_failing_is_paused(client, answer, why):
    [server] = client.serve(answer)
    client.set("DEBUGINFOD_TIMEOUT", "0.2" if why == "timed out" else "60")
    search = client.search()
    assert not client.gets_names(search)
    assert client.messages[-1].startswith(
        f"Debug info for program from {server.url}: failed ({why}"
    )
    assert not any(search.debuginfod.fetch(f"{number:04x}", "file") for number in range(9))
    assert len(server.asked) <= 3
    assert client.messages[-1].startswith(f"Not asking {server.url} for 10 minutes")
    assert client.cached() == {}  # a failure is not recorded as a miss


def test_a_failure_affects_only_its_file(client):
    client.serve(lambda r: client.sends_the_file(r) if BUILD_ID in r.path else r.reply(b"", 500))
    search = client.search()
    assert search.debuginfod.fetch("0123", "another") is None
    assert client.gets_names(search)


def test_the_timeout_is_for_each_request(client):
    def others_slowly_not_found(request):
        if BUILD_ID in request.path:
            return client.sends_the_file(request)
        request.over.wait(0.3)
        return not_found(request)

    client.serve(others_slowly_not_found)
    client.set("DEBUGINFOD_TIMEOUT", "2")
    search = client.search()
    assert not any(search.debuginfod.fetch(f"{number:04x}", "file") for number in range(8))
    assert client.gets_names(search)


@pytest.mark.parametrize(
    "words",
    [
        "ima:enforcing {}",
        "ima:enforcing ima:unknown {} ima:ignore",
        "ima:enforcing {0} ima:ignore {0}/",
    ],
)
def test_a_server_whose_files_need_signatures_is_not_asked(client, words):
    [server] = client.serve(client.sends_the_file)
    client.set("DEBUGINFOD_URLS", words.format(server.url))
    assert not client.gets_names()
    assert (server.asked, client.cached()) == ([], {})
    [message] = client.messages
    assert message.startswith(f"Not asking {server.url}: ima:enforcing")

    client.entry.parent.mkdir(parents=True)
    client.entry.write_bytes(client.debug_file)  # as debuginfod-find would
    assert client.gets_names()


def test_a_policy_applies_until_the_next(client):
    before, signed, after = client.serve(not_found, client.sends_the_file, not_found)
    client.set("DEBUGINFOD_URLS", f"{before.url} ima:enforcing {signed.url} ima:ignore {after.url}")
    assert not client.gets_names()
    assert [len(server.asked) for server in (before, signed, after)] == [1, 0, 1]
    assert client.cached() == {}, "a miss would keep gdb from asking the server that has it"


def test_headers_and_passwords_go_only_to_their_server(client, tmp_path):
    seen = []

    def answer(request):
        seen.append([request.headers[name] for name in ("X-Key", "Authorization", "Cookie")])
        if request.server is elsewhere:
            return client.sends_the_file(request)
        request.send_response(302)
        request.send_header("Location", elsewhere.url if request.path == "/moved" else "/moved")
        return request.end_headers()

    elsewhere = client.enter_context(mock_server(answer))
    [server] = client.serve(answer)
    (tmp_path / "headers").write_bytes(b"X-Key: a:b\r\n\nno header\n: none\nCookie:c=d")
    client.set("DEBUGINFOD_HEADERS_FILE", str(tmp_path / "headers"))
    client.set("DEBUGINFOD_URLS", server.url.replace("://", "://me:s3cr3t@"))
    assert client.gets_names()
    assert seen == [["a:b", "Basic bWU6czNjcjN0", "c=d"]] * 2 + [[None] * 3]


def test_a_missing_headers_file_is_reported(client, tmp_path):
    client.serve(client.sends_the_file)
    client.set("DEBUGINFOD_HEADERS_FILE", str(tmp_path / "missing"))
    assert client.gets_names()
    assert "check DEBUGINFOD_HEADERS_FILE" in client.messages[0]


def test_the_next_server_is_tried_after_a_dead_one(client):
    [server] = client.serve(client.sends_the_file)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        client.set("DEBUGINFOD_URLS", f"127.0.0.1:{closed_port.getsockname()[1]} {server.url}/")
        assert client.gets_names()
    assert "Connection refused" in client.messages[0]


def test_a_proxy_is_used_unless_the_server_is_exempt(client):
    proxy = client.enter_context(mock_server(client.sends_the_file))
    [server] = client.serve(not_found)
    client.set("http_proxy", proxy.url)
    client.set("no_proxy", "127.0.0.1")
    assert client.search().debuginfod.fetch("0123", "another") is None
    client.set("no_proxy", "")
    assert client.gets_names()
    assert server.asked == ["/buildid/0123/debuginfo"]
    assert proxy.asked == [f"{server.url}/buildid/{BUILD_ID}/debuginfo"]


def test_each_redirect_chooses_its_own_proxy(client):
    proxy = client.enter_context(mock_server(client.sends_the_file))
    elsewhere = client.enter_context(mock_server(not_found))

    def redirect(request):
        request.send_response(302)
        request.send_header("Location", f"{elsewhere.url}/moved")
        request.end_headers()

    [server] = client.serve(redirect)
    client.set("http_proxy", proxy.url)
    client.set("no_proxy", server.url.removeprefix("http://"))
    assert client.gets_names()
    assert (len(server.asked), proxy.asked) == (1, [f"{elsewhere.url}/moved"])


def test_a_file_url(client, tmp_path):
    served = tmp_path / "served/buildid" / BUILD_ID / "debuginfo"
    served.parent.mkdir(parents=True)
    served.write_bytes(client.debug_file)
    client.set("DEBUGINFOD_URLS", f"file://{tmp_path}/empty file://{tmp_path}/served")
    assert client.gets_names()
    assert len(client.messages) == 1


def test_endless_redirects(client):
    def redirect(request):
        request.send_response(302)
        request.send_header("Location", "/again")
        request.end_headers()

    client.serve(redirect)
    assert not client.gets_names()
    assert "too many redirects" in client.messages[-1]


def test_another_file_is_not_kept(client):
    other = client.debug_file.replace(bytes.fromhex(BUILD_ID), bytes(8))
    client.serve(lambda request: request.reply(other))
    assert not client.gets_names()
    assert client.cached() == {}
    assert "it sent another file" in client.messages[-1]


@pytest.mark.parametrize("size", [None, "no-content-length"])
def test_size_limit(client, size):
    client.serve(lambda request: request.reply(client.debug_file, size=size))
    client.set("DEBUGINFOD_MAXSIZE", "1000")
    assert not client.gets_names()
    assert client.cached() == {}
    assert "raise DEBUGINFOD_MAXSIZE" in client.messages[-1]


def test_a_long_download_shows_progress(client):
    def halts_until_shown(request):
        request.reply(client.debug_file[:100], size=len(client.debug_file))
        while not any(" of " in message for message in client.messages) and not request.over.wait(
            0.01
        ):
            pass
        request.wfile.write(client.debug_file[100:])

    client.serve(halts_until_shown)
    assert client.gets_names()
    assert any(message.endswith("0.0 MB of 0.0 MB...") for message in client.messages)


def test_the_usual_cache_folder(client, monkeypatch, tmp_path):
    client.serve(client.sends_the_file)
    monkeypatch.delenv("DEBUGINFOD_CACHE_PATH")
    client.set("HOME", str(tmp_path))
    client.set("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert client.gets_names()
    assert (tmp_path / "xdg/debuginfod_client" / BUILD_ID / "debuginfo").exists()


def test_a_cache_that_cannot_be_written(client):
    client.serve(client.sends_the_file)
    client.cache.touch()
    assert not client.gets_names()
    assert "set DEBUGINFOD_CACHE_PATH" in client.messages[0]


def test_unwinding_uses_the_cache_and_never_the_network(client):
    def outcome():
        process = Process(client.program, methods=["dwarf"])
        return process.unwind({16: BASE + client.address, 7: SP}, 0)[1]

    [server] = client.serve(client.sends_the_file)
    assert outcome().startswith("no-")
    assert server.asked == []
    assert client.gets_names()
    assert not outcome().startswith("no-")


def test_a_password_in_the_url_is_sent_and_not_shown(client):
    def if_authorised(request):
        is_known = request.headers["Authorization"] == "Basic bWU6czNjcjN0"
        request.reply(client.debug_file if is_known else b"", 200 if is_known else 401)

    [server] = client.serve(if_authorised)
    client.set("DEBUGINFOD_URLS", server.url.replace("://", "://me:s3cr3t@"))
    assert client.gets_names()
    assert "s3cr3t" not in " ".join(client.messages)
