"""The checkout's ebpfprof, laid out as a guest's /usr/local.

The Python sources are copied for every run. The rest comes from a cached wheel, whose key
leaves those sources out, so that editing them rebuilds nothing.
"""

import os
import shutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from vagrant.bytecode import Compiler
from vagrant.cache import cached
from vagrant.host import CHECKOUT, call

BUILD_INPUTS = ["setup.py", "pyproject.toml", "MANIFEST.in", "arch/**/*", "bpf/**/*"]
# An editable install leaves these in the checkout, where they go stale.
GENERATED = {"bpf_files", "profile.descriptor", "push.descriptor"}
PIP = ["-m", "pip", "--disable-pip-version-check"]

Files = dict[str, bytes]


def install_product(prefix: Path, compiler: Compiler) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    package = _read("ebpfprof/**/*")
    sources = {name: data for name, data in package.items() if name.endswith(".py")}
    others = {name: data for name, data in package.items() if name not in sources}
    built = _built_files(project, _read(*BUILD_INPUTS) | others, sources)

    packages = prefix / "lib" / compiler.name / "dist-packages"
    shutil.copytree(_dependencies(project, compiler), packages)
    shutil.copytree(built, packages, dirs_exist_ok=True)
    _write(packages, sources)
    compiler.compile(packages / "ebpfprof")

    launcher = b"#!/usr/bin/python3\n" + sources["ebpfprof/__main__.py"]
    _write(prefix, {"bin/ebpfprof": launcher})
    (prefix / "bin/ebpfprof").chmod(0o755)


def _built_files(project: dict[str, Any], inputs: Files, sources: Files) -> Path:
    def build(folder: Path) -> None:
        python = _build_environment(project["build-system"]["requires"]) / "bin/python"
        wheel = [*PIP, "wheel", "--no-build-isolation", "--no-deps", "."]
        # In a copy, since setuptools leaves a build folder behind and trusts it the next time.
        with tempfile.TemporaryDirectory(prefix="ebpfprof-wheel-") as name:
            tree = Path(name)
            _write(tree, inputs | sources | _read("LICENSE", "README.md"))
            call(python, *wheel, cwd=tree, env=os.environ | {"EBPFPROF_PURE": "1"})
            with zipfile.ZipFile(next(tree.glob("*.whl"))) as archive:
                archive.extractall(folder, set(archive.namelist()) - set(sources))

    return cached("built", inputs, build)


def _build_environment(requirements: list[str]) -> Path:
    """pip's own would be installed anew after each edit to the BPF source."""

    def build(folder: Path) -> None:
        call(sys.executable, "-m", "venv", folder)
        call(folder / "bin/python", *PIP, "install", "--no-compile", *requirements)

    return cached("build-tools", (os.path.realpath(sys.executable), requirements), build)


def _dependencies(project: dict[str, Any], compiler: Compiler) -> Path:
    # Those with a marker are the compiled ones, which are optional.
    requirements = [line for line in project["project"]["dependencies"] if ";" not in line]

    def build(folder: Path) -> None:
        python = _build_environment(project["build-system"]["requires"]) / "bin/python"
        pure = ["--platform=any", "--only-binary=:all:", "--no-compile"]
        call(python, *PIP, "install", *pure, "--target", folder, *requirements)
        compiler.compile(folder)

    return cached(f"dependencies-{compiler.name}", requirements, build)


def _read(*patterns: str) -> Files:
    ignored = {"__pycache__", "guest.toml", *GENERATED}
    paths = (path for pattern in patterns for path in CHECKOUT.glob(pattern) if path.is_file())
    names = sorted(path.relative_to(CHECKOUT) for path in paths)
    return {
        str(name): (CHECKOUT / name).read_bytes()
        for name in names
        if ignored.isdisjoint(name.parts)
    }


def _write(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
