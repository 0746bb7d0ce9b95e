"""Asks a running .NET for its perf map and jitdump, through its diagnostics socket."""

import os
import socket
import stat
import time
from contextlib import suppress
from struct import Struct

from ebpfprof import fs
from ebpfprof.errors import reason_of
from ebpfprof.runtimes.jit.live_files import JitProcess

_TIMEOUT_S = 3
_MAGIC = b"DOTNET_IPC_V1\0"
_MESSAGE = Struct("<14sHBBHI")  # magic, size, command set, command, 0, argument or result
_PROCESS_COMMANDS, _ENABLE_PERF_MAP, _BOTH_FILES = 4, 5, 1
_SUCCESS = _MESSAGE.pack(_MAGIC, _MESSAGE.size, 0xFF, 0, 0, 0)
_CREDENTIALS = Struct("iII")


def enable_map(pid: int, process: JitProcess) -> str:
    """Returns a message for the user, or nothing if the process has no socket yet."""
    name = f"dotnet-diagnostic-{process.inner_pid}-{process.start_ticks}-socket"
    folder = process.root.folder(_temporary_folder(pid))
    handle = folder.handle_of(name) if folder else None
    if handle is None:
        return ""
    try:
        status = fs.stat(handle)
        if not (stat.S_ISSOCK(status.st_mode) and process.may_own(status)):
            raise OSError(f"{name} is not its socket")
        _request(f"/proc/self/fd/{handle}", pid)
    except OSError as error:
        reason = reason_of(error)
        return (
            f"Could not turn on the perf map of .NET process {pid} ({reason}): "
            "start it with DOTNET_PerfMapEnabled=1."
        )
    finally:
        os.close(handle)
    return f"Turned on the perf map of .NET process {pid}. It stays on until the process ends."


def _request(path: str, pid: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(path)
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[0] != pid:
            raise OSError("another process listens on its socket")
        command = (_PROCESS_COMMANDS, _ENABLE_PERF_MAP, 0, _BOTH_FILES)
        connection.sendall(_MESSAGE.pack(_MAGIC, _MESSAGE.size, *command), socket.MSG_NOSIGNAL)
        reply = b""
        while len(reply) < _MESSAGE.size:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (more := connection.recv(_MESSAGE.size - len(reply))):
                break
            reply += more
    if reply != _SUCCESS:
        raise OSError("it refused, as versions before 8 do")


def _temporary_folder(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        for entry in file.read().split(b"\0"):
            if entry.startswith(b"TMPDIR=/"):
                return os.fsdecode(entry.partition(b"=")[2])
    return "/tmp"
