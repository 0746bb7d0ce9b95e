"""A guest's kernel, and the little it needs to reach the host's folders."""

import lzma
import re
import shutil
from pathlib import Path

from vagrant.cache import cached
from vagrant.debian import open_archive
from vagrant.settings import Guest

MODULES = ["virtio_pci", "virtio_mmio", "9pnet_virtio", "9p"]


def kernel_folder(guest: Guest) -> Path:
    """Holds `image`, and in `boot` a static busybox and modules whose names sort in load order."""

    def build(folder: Path) -> None:
        unpacked, boot = folder / "unpacked", folder / "boot"
        unpacked.mkdir()
        boot.mkdir()
        with open_archive(guest.kernel_suite, guest.debian_arch) as archive:
            package = archive.first_dependency(guest.kernel)
            archive.unpack_alone(package, unpacked, "./boot", "*/kernel/fs", "*/net/9p", "*/virtio")
            archive.unpack_alone("busybox-static", unpacked, "*/bin/busybox")
        next(unpacked.glob("boot/vmlinu*")).rename(folder / "image")
        next(unpacked.glob("**/bin/busybox")).rename(boot / "busybox")
        for index, (name, code) in enumerate(_modules_in_order(unpacked).items()):
            (boot / f"{index:02}-{name}.ko").write_bytes(code)
        shutil.rmtree(unpacked)

    name = f"kernel-{guest.kernel_suite}-{guest.debian_arch}"
    return cached(name, (guest.kernel, MODULES), build)


def _modules_in_order(unpacked: Path) -> dict[str, bytes]:
    paths = {path.name.partition(".")[0]: path for path in unpacked.glob("**/*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in paths:  # what has no file is built in
            return
        code = paths[name].read_bytes()
        if paths[name].suffix == ".xz":
            code = lzma.decompress(code)
        for dependency in re.findall(rb"\0depends=([^\0]*)", code)[0].decode().split(","):
            add(dependency)
        ordered[name] = code

    for name in MODULES:
        add(name)
    return ordered
