"""The command line that boots a guest."""

from pathlib import Path

from vagrant.settings import Guest

# The guest ends by rebooting, as does a panic. QEMU exits on either.
FLAGS = "-accel tcg -smp 2 -nodefaults -nic none -display none -no-reboot -serial stdio"
# Page table isolation and its like make each emulated system call several times slower.
KERNEL_FLAGS = "quiet panic=-1 oops=panic mitigations=off"


def qemu_command(
    guest: Guest,
    kernel: Path,
    initramfs: Path,
    read_only: dict[str, Path],
    writable: dict[str, Path],
) -> list[str]:
    """The folders go by the tags under which `init` mounts them. The console is QEMU's output."""
    command = [guest.qemu, *FLAGS.split(), *guest.qemu_flags.split()]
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
