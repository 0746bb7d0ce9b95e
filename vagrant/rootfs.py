"""A guest's user space."""

from pathlib import Path

from vagrant.bytecode import Compiler
from vagrant.cache import cached
from vagrant.debian import open_archive
from vagrant.settings import Guest

# dash is the shell, as on any Debian: busybox has no unwind tables.
PACKAGES = ["busybox", "dash", "libbpf1", "python3", "xz-utils"]

# Debian 12 has capstone 4, and PyPI has no wheel for arm or riscv64. These two need nothing of
# Debian 13 but each other, so every guest can have them.
CAPSTONE_SUITE = "trixie"
CAPSTONE = ["libcapstone5", "python3-capstone"]

# What the packages' scripts would have written.
FILES = {
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
}

# Scripts name these by their full paths. The other applets are linked when the guest boots.
APPLETS = ["env"]


def root_folder(guest: Guest) -> Path:
    packages = PACKAGES + guest.packages

    def build(root: Path) -> None:
        with open_archive(guest.suite, guest.debian_arch) as archive:
            archive.unpack_with_dependencies(packages, root)
        with open_archive(CAPSTONE_SUITE, guest.debian_arch) as archive:
            for package in CAPSTONE:
                archive.unpack_alone(package, root, "./usr/lib")
        for name, text in FILES.items():
            (root / name).write_text(text)
        for name in APPLETS:
            (root / "usr/bin" / name).symlink_to("busybox")
        (root / "usr/local").mkdir(exist_ok=True)
        Compiler(guest.suite).compile(*root.glob("usr/lib/python3*"))

    inputs = (packages, CAPSTONE_SUITE, CAPSTONE, FILES, APPLETS)
    return cached(f"root-{guest.suite}-{guest.debian_arch}", inputs, build)
