import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.export import pusher
from ebpfprof.export.pusher import Pusher, folder_name, jittered_backoff

from support.profiler import TIMEOUT_S, wait_until
from support.push_http import Answer
from support.push_servers import Otlp, Parca, Pyroscope
from support.push_windows import named, sample, window

NEVER_S = 10 * TIMEOUT_S


@pytest.fixture
def push(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with ExitStack() as stack:

        def start(endpoint, *names, backoff_s=0.001, spool_bytes=1 << 20, delay_s=0):
            started = Pusher(endpoint, str(tmp_path), spool_bytes, lambda _: backoff_s, delay_s)
            stack.callback(started.close, 0)
            for name in names:
                started.submit(named(name))
            return started

        yield start


@pytest.fixture
def server():
    with Pyroscope() as server:
        yield server


@pytest.fixture
def dead_server():
    server = Pyroscope()
    yield server
    server.stop()


def leaves(server):
    return [row.stack[0] for row in server.rows if ":cpu:nanoseconds:cpu:" in row.type]


def spooled(root):
    return sorted(root.glob("*/*.parcel"))


@pytest.mark.parametrize("kind", [Pyroscope, Parca, Otlp])
def test_closing_delivers_all_in_order(kind, push, tmp_path, caplog):
    with kind() as server:
        pushing = push(server.endpoint(), "a", "b", "c")
        pushing.close(TIMEOUT_S)
    assert leaves(server) == ["a", "b", "c"]
    assert pushing.counts() == (3, 0, 0, 0, 0, 0)
    assert not spooled(tmp_path)
    assert not caplog.messages


def test_a_window_waits_for_the_delay(server, push):
    pushing = push(server.endpoint(), delay_s=0.3)
    submitted_at = time.monotonic()
    pushing.submit(named("a"))
    wait_until(lambda: pushing.counts().sent)
    assert server.requests[0].arrived_at - submitted_at >= 0.3


def test_closing_ends_the_delay(server, push, tmp_path):
    pushing = push(server.endpoint(), "a", delay_s=NEVER_S)
    wait_until(lambda: spooled(tmp_path))
    assert not server.requests
    pushing.close(TIMEOUT_S)
    assert leaves(server) == ["a"]


def test_an_outage_costs_two_log_lines_and_no_window(dead_server, push, caplog):
    pushing = push(dead_server.endpoint(), "a", "b")
    wait_until(lambda: pushing.counts().retried >= 5)
    dead_server.start()
    wait_until(lambda: pushing.counts().sent == 2)
    assert leaves(dead_server) == ["a", "b"]
    assert caplog.messages == [
        f"{dead_server.url}: cannot deliver, and will keep trying: Connection refused",
        f"{dead_server.url}: delivering again",
    ]


def test_a_restart_with_new_credentials_sends_what_was_spooled(server, push, caplog):
    server.script.extend([Answer(401, b"who is old-token?")] * 2)
    first = push(server.endpoint(token="old-token"), "a", "b", backoff_s=NEVER_S)
    wait_until(lambda: first.counts().retried)
    first.close(TIMEOUT_S)  # tries once more, and does not wait for the timeout
    assert first.counts()[:5] == (0, 2, 0, 0, 2)
    assert "(check the credentials and the tenant): who is [secret]?" in caplog.text
    push(server.endpoint(token="new-token"), "c").close(TIMEOUT_S)
    assert leaves(server) == ["a", "b", "c"]


def test_settings_can_be_checked_without_a_request(server):
    pusher.check(server.endpoint(token="good"))
    with pytest.raises(ProfilerError, match="one line"):
        pusher.check(server.endpoint(token="bad\n"))
    assert not server.requests


def test_each_destination_and_tenant_has_its_own_folder(server):
    endpoints = [server.endpoint(), server.endpoint("/prefix"), server.endpoint(tenant="other")]
    assert len({folder_name(endpoint) for endpoint in endpoints}) == 3


def test_a_hung_server_blocks_neither_the_spool_nor_closing(server, push, tmp_path, caplog):
    server.script.append(server.hang)
    hung = push(server.endpoint(timeout_s=NEVER_S), "a")
    wait_until(lambda: server.requests)
    hung.submit(named("b"))
    wait_until(lambda: len(spooled(tmp_path)) == 2)
    with Parca() as other:
        push(other.endpoint(), "x").close(TIMEOUT_S)
    assert leaves(other) == ["x"]
    hung.submit(named("c"))
    began = time.monotonic()
    hung.close(0.2)
    assert time.monotonic() - began < TIMEOUT_S
    assert len(spooled(tmp_path)) == 3
    assert not caplog.messages


def test_sigkill_loses_no_submitted_window(server, push, tmp_path):
    script = """if True:
        import sys
        from ebpfprof.export import endpoint, pusher
        from support.push_windows import named, sample, window
        address = endpoint.parse(sys.argv[1])._replace(timeout_s=600)
        pushing = pusher.Pusher(address, sys.argv[2], 1 << 20)
        for name in "abc":
            pushing.submit(named(name))
        sys.stdin.read()
    """
    server.script.append(server.hang)
    command = [sys.executable, "-P", "-c", script, server.url, tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as agent:
        wait_until(lambda: server.requests and len(spooled(tmp_path)) == 3)
        agent.kill()
    assert agent.returncode == -signal.SIGKILL
    push(server.endpoint()).close(TIMEOUT_S)
    assert leaves(server) == ["a", "b", "c"]


def test_a_hung_disk_neither_blocks_submit_nor_fills_memory(server, push, monkeypatch, caplog):
    stuck, freed, replace = threading.Event(), threading.Event(), os.replace

    def slow_replace(*arguments, **options):
        stuck.set()
        freed.wait(TIMEOUT_S)
        replace(*arguments, **options)

    monkeypatch.setattr(os, "replace", slow_replace)
    pushing = push(server.endpoint(), "a")
    assert stuck.wait(TIMEOUT_S)
    names = [f"w{n}" for n in range(pusher.MAX_WAITING_WINDOWS + 2)]
    for name in names:
        pushing.submit(named(name))
    assert pushing.counts().dropped == 2
    freed.set()
    pushing.close(TIMEOUT_S)
    assert sorted(leaves(server)) == sorted(["a", *names[2:]])
    assert len(caplog.messages) == 1


def test_refusals_cost_only_their_batches_and_one_line(server, push, caplog):
    server.script.extend([server.failure(400, "bad 1"), server.serve, server.failure(400, "bad 2")])
    pushing = push(server.endpoint(), "a", "b", "c", "d")
    pushing.close(TIMEOUT_S)
    assert leaves(server) == ["b", "d"]
    assert pushing.counts() == (2, 0, 2, 0, 0, 0)
    (line,) = caplog.messages
    assert "dropping a batch that was refused: HTTP 400" in line


@pytest.mark.parametrize("status", [429, 500])
def test_an_outage_that_looks_like_refusals_costs_no_batch(server, push, status):
    server.script.extend([server.failure(status, "no storage")] * 45)
    pushing = push(server.endpoint(), "a", "b", "c")
    wait_until(lambda: pushing.counts().sent + pushing.counts().rejected == 3)
    assert sorted(leaves(server)) == ["a", "b", "c"]


def test_a_batch_that_always_fails_is_dropped_once_another_gets_through(server, push):
    serve = server.serve

    def refuse_the_first(request):
        is_first = request.body == (server.requests or [request])[0].body
        return server.failure(500, "cannot parse") if is_first else serve(request)

    server.serve = refuse_the_first
    pushing = push(server.endpoint(), "a")
    wait_until(lambda: pushing.counts().retried > 12)
    assert not pushing.counts().rejected
    pushing.submit(named("b"))
    wait_until(lambda: not pushing.counts().queued and pushing.counts().rejected)
    assert (leaves(server), pushing.counts().rejected) == (["b"], 1)


def test_many_services_share_a_flush_of_the_server(dead_server, push):
    """Pyroscope answers at its next flush, of which a window has 20. Each would take one batch."""
    pushing = push(dead_server.endpoint())
    pushing.submit(window(*(sample("main", service=f"s{n}") for n in range(300))))
    wait_until(lambda: pushing.counts().queued == 300)
    flush = threading.Barrier(15, timeout=TIMEOUT_S)

    def at_the_flush(request):
        flush.wait()
        return dead_server.serve(request)

    dead_server.script.extend([dead_server.serve] * 32 + [at_the_flush] * flush.parties)
    dead_server.start()
    wait_until(lambda: pushing.counts().sent == 300)
    assert len({row.labels["service_name"] for row in dead_server.rows}) == 300
    assert len(leaves(dead_server)) == 300


def test_retry_after_is_kept_even_while_closing(server, push):
    server.script.append(Answer(429, b"", {"Retry-After": 1}))
    pushing = push(server.endpoint(), "a", backoff_s=NEVER_S)
    wait_until(lambda: pushing.counts().retried)
    pushing.close(TIMEOUT_S)
    first, second = server.requests
    assert second.arrived_at - first.arrived_at >= 1
    assert leaves(server) == ["a"]


def test_a_retry_after_beyond_the_timeout_leaves_the_batch_spooled(server, push, tmp_path):
    server.script.append(Answer(503, b"", {"Retry-After": "9" * 400}))
    pushing = push(server.endpoint(), "a")
    wait_until(lambda: pushing.counts().retried)
    pushing.close(TIMEOUT_S)
    assert len(server.requests) == len(spooled(tmp_path)) == 1


def test_a_window_that_cannot_be_packed_costs_only_itself(server, push, caplog):
    pushing = push(server.endpoint())
    pushing.submit(named("a")._replace(kind="unheard of"))
    pushing.submit(named("b"))
    pushing.close(TIMEOUT_S)
    assert leaves(server) == ["b"]
    assert pushing.counts().dropped == len(caplog.messages) == 1


def test_backoff_doubles_up_to_a_minute_with_jitter():
    for failures, longest_s in [(1, 2), (2, 4), (5, 32), (6, 60), (10**6, 60)]:
        waits = {jittered_backoff(failures) for _ in range(50)}
        assert len(waits) > 1
        assert longest_s / 2 <= min(waits) <= max(waits) <= longest_s
