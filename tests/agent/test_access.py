"""Who gets an agent's profiles."""

import os
import re
import socket
import stat
from contextlib import contextmanager

import pytest

from support.agents import RunningAgent
from support.profiler import EBPFPROF, TIMEOUT_S, wait_until
from support.tools import skip_without, tool

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

NOBODY, SUDOER, SERVICE = 65534, 54321, 54322
PROFILE = "/debug/pprof/profile?seconds=0.1"


@contextmanager
def socket_of(uid, host):
    """A socket belongs to whoever makes it."""
    os.seteuid(uid)
    try:
        made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(0)
    with made:
        made.settimeout(TIMEOUT_S)
        yield made


def status(uid, address, path=PROFILE, headers=""):
    with socket_of(uid, address[0]) as connection:
        connection.connect(address)
        connection.sendall(f"GET {path} HTTP/1.0\r\n{headers}\r\n".encode())
        with connection.makefile("rb") as answer:
            return int(answer.read().split()[1])


def listening(profiler, build, address, program=(EBPFPROF,), **environment):
    target = profiler.spawn_ready(build("chain.c"), 600_000)
    options = ("--pid", target.pid, "--offcpu", "--listen", address)
    agent = RunningAgent(profiler, *options, program=program, environment=environment)
    return int(re.search(r"Listening on \S+:(\d+)", agent.log())[1])


@pytest.mark.parametrize(
    ("listen", "hosts"), [("0", ["127.0.0.1", "::ffff:127.0.0.1"]), ("[::1]:0", ["::1"])]
)
def test_without_a_token_profiles_go_to_root_and_who_ran_sudo(profiler, build, listen, hosts):
    if not os.path.exists("/proc/net/if_inet6"):
        skip_without("IPv6")
    port = listening(profiler, build, listen, SUDO_UID=str(SUDOER), SUDO_GID=str(SUDOER))
    for address in ((host, port) for host in hosts):
        assert [status(uid, address) for uid in (0, SUDOER, NOBODY)] == [200, 200, 403]
        assert status(NOBODY, address, "/debug/pprof/offcpu?seconds=0.1") == 403
        assert [status(NOBODY, address, path) for path in ("/metrics", "/healthz")] == [200, 200]
        for header in ("Host: rebound.example", "Origin: null", "Sec-Fetch-Site: cross-site"):
            assert status(0, address, headers=f"{header}\r\n") == 403
        assert status(0, address, headers="Sec-Fetch-Site: none\r\n") == 200


def test_an_agent_that_is_not_root_serves_its_own_user(profiler, build):
    capabilities = "+bpf,+perfmon,+sys_admin,+syslog,+sys_ptrace,+dac_override,+ipc_lock"
    program = (
        *(tool("setpriv"), f"--reuid={SERVICE}", f"--regid={SERVICE}", "--clear-groups"),
        *(f"--inh-caps={capabilities}", f"--ambient-caps={capabilities}", EBPFPROF),
    )
    address = "127.0.0.1", listening(profiler, build, "0", program)
    assert [status(uid, address) for uid in (0, SERVICE, NOBODY)] == [200, 200, 403]


def test_with_a_token_any_user_gets_profiles(profiler, build):
    address = "127.0.0.1", listening(profiler, build, "0", EBPFPROF_LISTEN_TOKEN="s3cret")
    assert status(NOBODY, address, headers="Authorization: Bearer s3cret\r\n") == 200
    assert status(0, address) == 401


def test_a_closed_socket_has_no_user(profiler):
    from ebpfprof.agent.listener import peer_uid  # noqa: PLC0415

    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket_of(NOBODY, "127.0.0.1") as client:
            client.connect(server.getsockname())
            connection = profiler.enter_context(server.accept()[0])
            assert peer_uid(connection) == NOBODY
        assert peer_uid(connection) is None


def test_a_store_in_a_public_folder_is_private(profiler, build, tmp_path):
    (store := tmp_path / "store").mkdir(0o755)
    target = profiler.spawn_ready(build("chain.c"), 600_000)
    options = ("--pid", target.pid, "-F", 499, "--interval", "200ms")
    with_open_umask = ("sh", "-c", 'umask 0; exec "$@"', "-", profiler.program)
    agent = RunningAgent(profiler, *options, program=with_open_umask)
    wait_until(lambda: any(store.rglob("*.pb.gz")))
    agent.stop()
    assert not [path for path in store.rglob("*") if path.stat().st_mode & stat.S_IRWXO]
