"""A guest's kernel and root folder. Both are built once and cached."""

import lzma
import re
import shutil
from pathlib import Path

from build_support.cache import cached_folder
from vagrant.debian import host_arch, open_archive
from vagrant.host import call
from vagrant.settings import Guest

# What a guest needs to mount the host's folders.
MODULES = ["virtio_pci", "virtio_mmio", "9pnet_virtio", "9p"]

# dash is the shell, as on any Debian: busybox has no unwind tables.
PACKAGES = ["busybox", "dash", "libbpf1", "python3", "xz-utils"]

# Debian 12 has capstone 4, and PyPI has no wheel for arm or riscv64. These two packages of
# Debian 13 depend on nothing else in it, so every guest can have them.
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

    name = f"guests/kernel-{guest.kernel_suite}-{guest.debian_arch}"
    return cached_folder(name, (guest.kernel, MODULES), build)


def _modules_in_order(unpacked: Path) -> dict[str, bytes]:
    paths = {path.name.partition(".")[0]: path for path in unpacked.glob("**/*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in paths:  # a module without a file is built in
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
        BytecodeCompiler(guest.suite).compile(*root.glob("usr/lib/python3*"))

    inputs = (packages, CAPSTONE_SUITE, CAPSTONE, FILES, APPLETS)
    return cached_folder(f"guests/root-{guest.suite}-{guest.debian_arch}", inputs, build)


class BytecodeCompiler:
    """Writes .pyc files, without which a guest's imports take several times as long.

    Bytecode depends on Python's version and not on the CPU. So this runs the guest's release of
    Python, but built for the host, which needs no emulation.
    """

    def __init__(self, suite: str) -> None:
        arch = host_arch()

        def build(root: Path) -> None:
            with open_archive(suite, arch) as archive:
                archive.unpack_with_dependencies(["python3"], root)
            _python(root, "-c", "import compileall")  # writes the bytecode of compileall itself

        self._root = cached_folder(f"guests/python-{suite}", arch, build)
        self.name = (self._root / "usr/bin/python3").resolve().name  # such as python3.11

    def compile(self, *folders: Path) -> None:
        # A syntax error is left for the guest to report, if it ever imports that file.
        script = "import compileall, sys\nfor d in sys.argv[1:]: compileall.compile_dir(d, quiet=2)"
        _python(self._root, "-B", "-c", script, *folders)


def _python(root: Path, *arguments: str | Path) -> None:
    loader = next(root.glob("usr/lib/*/ld-linux*.so.*"))
    python = (loader, "--library-path", loader.parent, root / "usr/bin/python3", "-S", "-P")
    call(*python, *arguments, env={"PYTHONHOME": str(root / "usr")})
