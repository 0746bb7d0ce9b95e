"""Installs the checkout's ebpfprof, uncompiled, in a folder that becomes a guest's /usr/local."""

import os
import shutil
from pathlib import Path

from build_support.cache import cached_folder
from build_support.requirements import CHECKOUT, PIP_INSTALL, dependencies, tools_python
from vagrant.host import call
from vagrant.system import BytecodeCompiler


def install_product(prefix: Path, compiler: BytecodeCompiler) -> None:
    packages = prefix / "lib" / compiler.name / "dist-packages"
    package = packages / "ebpfprof"
    shutil.copytree(_dependencies(compiler), packages)
    shutil.copytree(CHECKOUT / "ebpfprof", package, ignore=shutil.ignore_patterns("__pycache__"))
    incremental = os.environ | {"EBPFPROF_INCREMENTAL": "1"}
    call(
        tools_python(),
        "-B",
        "-m",
        "build_support.generated",
        package,
        cwd=CHECKOUT,
        env=incremental,
    )
    compiler.compile(package)

    launcher = prefix / "bin" / "ebpfprof"
    launcher.parent.mkdir()
    launcher.write_text("#!/usr/bin/python3\n" + (package / "__main__.py").read_text())
    launcher.chmod(0o755)


def _dependencies(compiler: BytecodeCompiler) -> Path:
    # Those with an environment marker are compiled, and optional.
    requirements = [line for line in dependencies() if ";" not in line]

    def build(folder: Path) -> None:
        pure = ["--platform=any", "--only-binary=:all:"]
        call(tools_python(), *PIP_INSTALL, *pure, "--target", folder, *requirements)
        compiler.compile(folder)

    return cached_folder(f"guests/dependencies-{compiler.name}", requirements, build)
