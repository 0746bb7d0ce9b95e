"""Which local user is at the other end of a TCP connection.

TCP has no SO_PEERCRED, and sock_diag needs AF_NETLINK, which the systemd unit forbids.
So the peer's socket is looked up in /proc/net.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from struct import iter_unpack

_Host = IPv4Address | IPv6Address

_ATTEMPTS = 3  # a table that changes while it is read can skip a row


def peer_uid(connection: socket.socket) -> int | None:
    """None if the peer is not on this host, has closed its socket, or cannot be told."""
    with suppress(OSError):
        for _ in range(_ATTEMPTS):
            if uids := set(_owners(connection.getpeername(), connection.getsockname())):
                return uids.pop() if len(uids) == 1 else None
    return None


def _owners(local: tuple[str, int], remote: tuple[str, int]) -> Iterator[int]:
    """Of the sockets with these two ends. An IPv6 socket can connect to an IPv4 address."""
    ends = [(_host(end[0]), end[1]) for end in (local, remote)]
    tables = {"tcp6": [(_as_ipv6(host), port) for host, port in ends]}
    if all(host.version == 4 for host, _ in ends):
        tables["tcp"] = ends
    for table, its_ends in tables.items():
        wanted = " {} {} ".format(*(_as_listed(*end) for end in its_ends)).encode()
        with suppress(FileNotFoundError), open(f"/proc/self/net/{table}", "rb") as file:
            for row in (line.split() for line in file if wanted in line):
                if int(row[9]):  # a closed socket has no inode, and can be listed as root's
                    yield int(row[7])


def _host(text: str) -> _Host:
    host = ip_address(text)
    return host.ipv4_mapped or host if isinstance(host, IPv6Address) else host


def _as_ipv6(host: _Host) -> _Host:
    return IPv6Address(f"::ffff:{host}") if host.version == 4 else host


def _as_listed(host: _Host, port: int) -> str:
    """The kernel prints an address as 32-bit words in its own byte order."""
    return "".join(f"{word:08X}" for (word,) in iter_unpack("=I", host.packed)) + f":{port:04X}"
