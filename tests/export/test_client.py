import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.export import client as client_module
from ebpfprof.export.client import HttpClient, excerpt
from ebpfprof.export.endpoint import parse
from ebpfprof.export.exporter import RetryError

from support.profiler import TIMEOUT_S, wait_until
from support.push_http import Answer, PrivateCa, Server
from support.tools import run


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return PrivateCa(tmp_path_factory.mktemp("ca"))


def post(endpoint, **options):
    with closing(HttpClient(endpoint, **options)) as client:
        return client.post("/in", b"body", {"Content-Type": "a/b"}, {"q": "x&y"})


def test_a_request_carries_the_credentials_and_the_tenant(server):
    post(server.endpoint(user="me", password="pw", tenant="team", headers={"X-Key": "k"}))
    post(server.endpoint(token="t0ken"))
    basic, bearer = server.requests
    assert (basic.path, basic.body) == ("/in?q=x%26y", b"body")
    names = ("Authorization", "X-Scope-OrgID", "X-Key", "Content-Type")
    assert [basic.headers[name] for name in names] == ["Basic bWU6cHc=", "team", "k", "a/b"]
    assert [bearer.headers[name] for name in names] == ["Bearer t0ken", None, None, "a/b"]


def test_secrets_that_a_server_echoes_are_blanked(server):
    server.script.append(lambda request: Answer(403, f"hunter2 {request.headers}".encode()))
    reply = post(server.endpoint(user="me", password="hunter2", headers={"X-Key": "api-key-1"}))
    assert reply.body.startswith(b"[secret] ")
    assert b"Basic [secret]\n" in reply.body
    assert b"X-Key: [secret]\n" in reply.body


def test_an_excerpt_is_one_short_printable_line_with_both_ends():
    line = excerpt(b"start\n\x1b[2J\xff" + b"x" * 10_000 + b"\r\nthe cause\n")
    assert line.isprintable()
    assert line.startswith("start ?[2J")
    assert line.endswith("x the cause")
    assert len(line) < 500


def test_redirects_are_not_followed(server):
    server.script.append(Answer(307, b"", {"Location": "/elsewhere"}))
    assert post(server.endpoint()).status == 307
    assert len(server.requests) == 1


def sending(head, more=b"", interval_s=0):
    def answer(request):
        request.connection.sendall(head)
        while more:
            request.connection.sendall(more)
            threading.Event().wait(interval_s)

    return answer


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\nX-Slow: ",
        b"HTTP/1.1 200 OK\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n",
    ],
    ids=["header", "untold length", "body"],
)
def test_the_deadline_holds_against_a_slow_reply(server, head):
    server.script.append(sending(head, b"x", interval_s=0.02))
    with pytest.raises(RetryError, match=r"no answer within 0\.2 s"):
        post(server.endpoint(timeout_s=0.2))


def test_an_endless_reply_is_cut_off(server):
    server.script.append(sending(b"HTTP/1.1 200 OK\r\n\r\n", bytes(4096)))
    with pytest.raises(RetryError, match="longer than 1000 bytes") as raised:
        post(server.endpoint(), max_reply_bytes=1000)
    assert raised.value.max_attempts == 1
    server.script.append(sending(b"HTTP/1.1 503 No\r\n\r\n", bytes(4096)))
    assert post(server.endpoint(), max_reply_bytes=1000)[::2] == (503, bytes(1000))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"", "closed connection"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", "IncompleteRead"),
    ],
)
def test_a_broken_answer_is_retried(server, answer, words):
    server.script.append(sending(answer))
    with pytest.raises(RetryError, match=words):
        post(server.endpoint())


def test_a_refusal_is_read_though_the_body_was_not_read():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        client = HttpClient(parse(f"otlp://127.0.0.1:{listener.getsockname()[1]}"))
        reply = pool.submit(client.post, "/", bytes(32 << 20))
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        assert reply.result().status == 413


def test_closing_ends_a_request_under_way(server):
    server.script.append(server.hang)
    client = HttpClient(server.endpoint(timeout_s=2 * TIMEOUT_S))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.post, "/", b"")
        wait_until(lambda: server.requests)
        client.close()
        assert isinstance(reply.exception(TIMEOUT_S), RetryError)


@pytest.mark.parametrize(("idle_s", "connections"), [(0.1, 1), (2, 3)])
def test_a_connection_serves_one_burst(server, monkeypatch, idle_s, connections):
    clock = SimpleNamespace(monotonic=lambda: idle_s * posts)
    monkeypatch.setattr(client_module, "time", clock)
    with closing(HttpClient(server.endpoint())) as client:
        for posts in range(3):  # noqa: B007 - the clock reads it
            assert client.post("/", b"x").status == 200
    assert len({request.connection for request in server.requests}) == connections


def test_tls_needs_the_private_ca(ca):
    with Server(ca.server_context()) as server:
        with pytest.raises(RetryError, match=r"not trusted.*for a private CA, give its file"):
            post(server.endpoint())
        assert not server.requests
        assert post(server.endpoint(ca_file=ca.file)).status == 200


def test_tls_needs_the_right_name(ca):
    with Server(ca.server_context(valid_for="DNS:other.invalid")) as server:
        with pytest.raises(RetryError, match="mismatch"):
            post(server.endpoint(ca_file=ca.file))
        assert not server.requests


def test_a_client_certificate(ca):
    cert_file, key_file = ca.issue("agent")
    with Server(ca.server_context(wants_client=True)) as server:
        with pytest.raises(RetryError):
            post(server.endpoint(ca_file=ca.file))
        assert not server.requests
        endpoint = server.endpoint(ca_file=ca.file, cert_file=cert_file, key_file=key_file)
        assert post(endpoint).status == 200


def test_bad_settings_fail_at_once(ca, tmp_path):
    (cert, key), (_, other_key) = ca.issue("one"), ca.issue("other")
    locked = str(tmp_path / "locked.key")
    run("openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:hunter2", "-out", locked)
    endpoint = parse("parca+https://127.0.0.1")
    for settings, words in [
        ({"ca_file": str(tmp_path / "missing")}, "No such file"),
        ({"ca_file": key}, "no PEM certificate"),
        ({"cert_file": cert, "key_file": other_key}, "its own unencrypted key"),
        ({"cert_file": cert, "key_file": locked}, "its own unencrypted key"),
        ({"key_file": key}, "give its certificate too"),
        ({"url": "http://127.0.0.1:1", "ca_file": ca.file}, r"write parca\+https://"),
        ({"token": "hunter2\n"}, "Authorization must be one line"),
        ({"token": "hunter2", "user": "me"}, "give one"),
        ({"headers": {"Key: hunter2": ""}}, "a header's name"),
    ]:
        with pytest.raises(ProfilerError, match=words) as raised:
            HttpClient(endpoint._replace(**settings))
        assert "hunter2" not in str(raised.value)
