"""One command in one boot.

Host and guest talk through a shared folder, which keeps the console's noise out: we write
`command`, and `init` writes `stdout`, `stderr` and, last of all, `status`.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vagrant.bytecode import Compiler
from vagrant.host import GuestError, require, tail
from vagrant.initramfs import initramfs
from vagrant.kernel import kernel_folder
from vagrant.product import install_product
from vagrant.qemu import qemu_command
from vagrant.rootfs import root_folder
from vagrant.settings import Guest

POLL_SECONDS = 0.05


def run_in_guest(guest: Guest, command: list[str], share: Path | None, timeout: float) -> int:
    require(guest.qemu, guest.qemu_package)
    kernel, root = kernel_folder(guest), root_folder(guest)
    with tempfile.TemporaryDirectory(prefix="ebpfprof-guest-") as name:
        job = Path(name)
        install_product(job / "product", Compiler(guest.suite))
        (job / "initramfs").write_bytes(initramfs(kernel / "boot"))
        (job / "command").write_bytes(_script(command, share))
        qemu = qemu_command(
            guest,
            kernel / "image",
            job / "initramfs",
            read_only={"root": root, "product": job / "product"},
            writable={"job": job} | ({"share": share} if share else {}),
        )
        (job / "status").touch()
        in_time = _boot(qemu, job, timeout)
        if status := (job / "status").read_text():
            return int(status)
        problem = (
            "stopped before the command ended" if in_time else f"timed out after {timeout:g} s"
        )
        console = tail((job / "console").read_bytes())
        raise GuestError(f"{guest.name} {problem}" + (console and f"; its console:\n{console}"))


def _script(command: list[str], share: Path | None) -> bytes:
    variables = f"share={shlex.quote(str(share or ''))} now={round(time.time())}"
    return os.fsencode(f"{variables}\nset -- {shlex.join(command)}\n")


def _boot(qemu: list[str], job: Path, timeout: float) -> bool:
    """Passes the output on as it comes. Returns whether the guest ended in time."""
    deadline = time.monotonic() + timeout
    with (
        open(job / "console", "wb") as console,
        open(job / "stdout", "w+b") as stdout,
        open(job / "stderr", "w+b") as stderr,
        # The guest must not outlive us, even if we are killed outright.
        subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *qemu],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
        ) as process,
    ):
        try:
            while time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                ended = process.poll() is not None
                for source, target in ((stdout, sys.stdout), (stderr, sys.stderr)):
                    shutil.copyfileobj(source, target.buffer)
                    target.flush()
                if ended:
                    return True
            return False
        finally:
            process.kill()
