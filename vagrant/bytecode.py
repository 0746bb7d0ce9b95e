"""Writes .pyc files, without which a guest's imports take several times as long.

Bytecode depends on Python's version and not on the CPU. So the guest's own release of
Python compiles it, but in its build for the host, which needs no emulation.
"""

from pathlib import Path

from vagrant.cache import cached
from vagrant.debian import host_arch, open_archive
from vagrant.host import call


class Compiler:
    def __init__(self, suite: str) -> None:
        arch = host_arch()

        def build(root: Path) -> None:
            with open_archive(suite, arch) as archive:
                archive.unpack_with_dependencies(["python3"], root)
            _python(root, "-c", "import compileall")  # leaves the compiler's own bytecode

        self._root = cached(f"python-{suite}", arch, build)
        self.name = (self._root / "usr/bin/python3").resolve().name  # such as python3.11

    def compile(self, *folders: Path) -> None:
        # A syntax error is left for the guest to report, if it ever imports that file.
        script = "import compileall, sys\nfor d in sys.argv[1:]: compileall.compile_dir(d, quiet=2)"
        _python(self._root, "-B", "-c", script, *folders)


def _python(root: Path, *arguments: str | Path) -> None:
    loader = next(root.glob("usr/lib/*/ld-linux*.so.*"))
    python = (loader, "--library-path", loader.parent, root / "usr/bin/python3", "-S", "-P")
    call(*python, *arguments, env={"PYTHONHOME": str(root / "usr")})
