"""Boots a guest to run one command.

Host and guest communicate through a shared folder, which keeps kernel messages out of the output.
The host writes `command`, and `init` writes `stdout`, `stderr` and, last of all, `status`.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vagrant.host import GuestError, require, tail
from vagrant.product import install_product
from vagrant.settings import Guest
from vagrant.system import BytecodeCompiler, kernel_folder, root_folder

INIT = Path(__file__).with_name("init")
POLL_SECONDS = 0.05

# The guest ends by rebooting, as does a panic. QEMU exits on either.
QEMU_FLAGS = "-accel tcg -smp 2 -nodefaults -nic none -display none -no-reboot -serial stdio"
# Page table isolation and other mitigations make each emulated system call several times slower.
# On a busy host, x86's check of the timer at boot fails, and the kernel would panic.
KERNEL_FLAGS = "quiet panic=-1 oops=panic mitigations=off no_timer_check"


def run_in_guest(guest: Guest, command: list[str], share: Path | None, timeout: float) -> int:
    require(guest.qemu, guest.qemu_package)
    kernel, root = kernel_folder(guest), root_folder(guest)
    with tempfile.TemporaryDirectory(prefix="ebpfprof-guest-") as name:
        job = Path(name)
        install_product(job / "product", BytecodeCompiler(guest.suite))
        (job / "initramfs").write_bytes(_initramfs(kernel / "boot"))
        (job / "command").write_bytes(_script(command, share))
        qemu = _qemu_command(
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
    """Copies the output as it arrives. Returns whether the guest ended in time."""
    deadline = time.monotonic() + timeout
    with (
        open(job / "console", "wb") as console,
        open(job / "stdout", "w+b") as stdout,
        open(job / "stderr", "w+b") as stderr,
        # The guest must not outlive us, even if we are killed by SIGKILL.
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


def _qemu_command(
    guest: Guest,
    kernel: Path,
    initramfs: Path,
    read_only: dict[str, Path],
    writable: dict[str, Path],
) -> list[str]:
    """The keys are the tags by which `init` mounts the folders. The console is QEMU's output."""
    command = [guest.qemu, *QEMU_FLAGS.split(), *guest.qemu_flags.split()]
    command += ["-kernel", str(kernel), "-initrd", str(initramfs)]
    command += ["-append", f"console={guest.console} {KERNEL_FLAGS}"]
    for tag, folder in (read_only | writable).items():
        path = str(folder).replace(",", ",,")
        access = (
            f"security_model=none,multidevs=remap,readonly={'on' if tag in read_only else 'off'}"
        )
        command += ["-fsdev", f"local,id={tag},path={path},{access}"]
        command += ["-device", f"{guest.share_device},fsdev={tag},mount_tag={tag}"]
    return command


def _initramfs(boot: Path) -> bytes:
    """In cpio's "newc" format, which the standard library cannot write."""
    program = stat.S_IFREG | 0o755
    members = [
        _cpio_member("init", program, INIT.read_bytes()),
        _cpio_member("boot", stat.S_IFDIR | 0o755),
        *(_cpio_member(f"boot/{path.name}", program, path.read_bytes()) for path in boot.iterdir()),
        _cpio_member("TRAILER!!!", 0),
    ]
    return b"".join(members)


def _cpio_member(name: str, mode: int, data: bytes = b"") -> bytes:
    # inode, mode, uid, gid, links, time, size, two devices, the name's size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = "070701" + "".join(f"{field:08x}" for field in fields)
    return _padded(f"{header}{name}\0".encode()) + _padded(data)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
