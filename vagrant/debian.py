"""Downloads and unpacks Debian packages for any suite and CPU. apt's state is kept apart."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vagrant.host import GuestError, call, require

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

# Read after the host's configuration, whose proxies we need and whose hooks we must not run.
CONFIGURATION = """
#clear APT::Architectures;
#clear APT::Default-Release;
#clear APT::Update;
#clear Acquire::IndexTargets::deb::Contents-deb;
#clear Acquire::IndexTargets::deb::DEP-11;
APT::Architecture "{arch}";
APT::Architectures {{ "{arch}"; }};
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
Dir::Cache "{folder}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Etc::preferences "/dev/null";
Dir::Etc::preferencesparts "/dev/null";
Dir::Etc::sourcelist "{folder}/sources.list";
Dir::Etc::sourceparts "/dev/null";
Dir::State "{folder}";
Dir::State::status "{folder}/status";
"""


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def apt(self, program: str, *arguments: str) -> str:
        options = ["-c", str(self._folder / "apt.conf")]
        environment = os.environ | {"LC_ALL": "C"}
        return call(program, *options, *arguments, cwd=self._folder, env=environment)

    def first_dependency(self, package: str) -> str:
        return self.apt("apt-cache", "depends", package).partition("Depends:")[2].split()[0]

    def unpack_alone(self, package: str, root: Path, *patterns: str) -> None:
        self.apt("apt-get", "download", package)
        _unpack(next(self._folder.glob(f"{package}_*.deb")), root, *patterns)

    def unpack_with_dependencies(self, packages: list[str], root: Path) -> None:
        self.apt("apt-get", "install", "--download-only", "--yes", *packages)
        # Packages ship files under both names, and rely on /usr being merged.
        for name in ("bin", "lib", "lib64", "sbin"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for package in sorted(self._folder.glob("archives/*.deb")):
            _unpack(package, root, "--exclude=./usr/share/doc", "--exclude=./usr/share/locale")


@contextmanager
def open_archive(suite: str, arch: str) -> Iterator[Archive]:
    source = f"deb [signed-by={KEYRING}] {_host_mirror()} {suite} main\n"
    with tempfile.TemporaryDirectory(prefix="ebpfprof-apt-") as name:
        folder = Path(name)
        (folder / "apt.conf").write_text(CONFIGURATION.format(arch=arch, folder=folder))
        (folder / "sources.list").write_text(source)
        (folder / "status").touch()
        for state in ("lists", "archives"):
            (folder / state / "partial").mkdir(parents=True)
        archive = Archive(folder)
        archive.apt("apt-get", "update", "--error-on=any")
        yield archive


def host_arch() -> str:
    require("dpkg", "dpkg")
    return call("dpkg", "--print-architecture").strip()


def _host_mirror() -> str:
    require("apt-get", "apt")
    mirrors = call("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise GuestError("the host's apt has no Debian mirror; run apt-get update")
    return mirrors[0]


def _unpack(package: Path, root: Path, *selection: str) -> None:
    """Runs none of the package's scripts, so it needs neither privilege nor emulation."""
    tar = ["tar", "-x", "--no-same-owner", "--keep-directory-symlink", "--wildcards", *selection]
    with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as deb:
        status = subprocess.call(tar, stdin=deb.stdout, cwd=root)
    if status or deb.returncode:
        raise GuestError(f"cannot unpack {package.name}")
