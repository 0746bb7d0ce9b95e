"""Compiles the hot modules with mypyc: one shared library, and a small stub for each module.

The wheel is linked with LTO, which inlines across modules. An incremental build is not, so that
only the modules that changed need compiling.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_support.incremental import Declarations, link_literals_by_name
from build_support.objects import INCREMENTAL, build_object, remove_unused_objects, run_in_parallel

# The line that marks a module that runs per sample, per frame or per distinct address.
HOT_MARKER = "\n# Compiled with mypyc.\n"

# Compiled modules need librt at run time; pyproject.toml installs it on these CPUs.
CPUS_WITH_LIBRT = ("x86_64", "aarch64")

_C_FOLDER = Path("build", "mypyc")
# A destructor that does not begin by untracking its object is that of an `acyclic` class.
_ACYCLIC_TRASHCAN = re.compile(
    r"(_dealloc\(\w+ \*self\)\n\{\n) *CPy_TRASHCAN_BEGIN\(.*\n((?:.*\n)*?) *CPy_TRASHCAN_END\(.*\n"
)
_LTO = "-flto=auto"  # uses all cores if make is installed


def compiled_modules() -> list[Extension]:
    """There are none in an editable install, where they would hide every edit."""
    if "bdist_wheel" not in sys.argv or os.environ.get("EBPFPROF_PURE"):
        return []
    if platform.machine() not in CPUS_WITH_LIBRT:
        return []
    if not _can_build_extension():
        print("No C compiler or no Python.h: ebpfprof will run uncompiled.", file=sys.stderr)
        return []
    from mypyc.build import mypycify  # noqa: PLC0415 - slow, and often not needed

    print("progress: translating Python to C", flush=True)
    sources = sorted(Path("ebpfprof").rglob("*.py"))
    paths = [str(path) for path in sources if HOT_MARKER in path.read_text("utf-8")]
    # The run-time dependencies are not installed here, so their types are unknown.
    lenient = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    level = os.environ.get("MYPYC_OPT_LEVEL", "2")
    library, *stubs = mypycify(
        [*lenient, *paths],
        opt_level=level,
        debug_level="0",
        group_name="ebpfprof.hot",
        multi_file=True,
        target_dir=str(_C_FOLDER),
    )
    library.include_dirs.append(str(_C_FOLDER / "ebpfprof"))  # mypyc puts its headers there
    for source in _C_FOLDER.glob("__native_*.c"):
        _remove_acyclic_trashcan(source)
    if INCREMENTAL:
        script = _C_FOLDER / "literals.ld"
        link_literals_by_name(sorted(_C_FOLDER.glob("__native_*.c")), script)
        library.extra_link_args = [str(script)]
    elif level != "0" and _can_build_extension(_LTO):
        library.extra_compile_args = [*library.extra_compile_args, _LTO]
        library.extra_link_args = [_LTO, f"-O{level}"]
    return [library, *stubs]


def _remove_acyclic_trashcan(source: Path) -> None:
    """Works around a fault in mypyc 2.5 that corrupts the heap.

    CPython's trashcan defers objects that are freed 50 levels deep, and links them through their
    GC header. Objects of `acyclic` classes have none, so it overwrites the memory before them.
    """
    source.write_text(_ACYCLIC_TRASHCAN.sub(r"\1\2", source.read_text("utf-8")), "utf-8")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")


def _can_build_extension(*flags: str) -> bool:
    command = [*_compiler(), *flags, f"-I{sysconfig.get_path('include')}", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        command += ["-xc", "-", "-o", f"{folder}/probe.so"]
        try:
            subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return False
    return True


class BuildExtensions(build_ext):
    """setuptools compiles the files of one extension one after another."""

    def build_extensions(self) -> None:
        self._declarations = Declarations(sorted(_C_FOLDER.rglob("__native*.h")))
        self._toolchain = (
            subprocess.check_output([*_compiler(), "--version"]),
            self.compiler.compiler_so,
            self.compiler.include_dirs,
            sys.version,
            version("mypy"),
        )
        jobs = [(each, source) for each in self.extensions for source in each.sources]
        jobs.sort(key=lambda job: os.path.getsize(job[1]), reverse=True)
        run_in_parallel("compiling C", self._compile, jobs)
        run_in_parallel("optimizing and linking", self._link, self.extensions)
        if INCREMENTAL:
            remove_unused_objects()

    def _objects(self, *sources: str) -> list[str]:
        return self.compiler.object_filenames(sources, output_dir=self.build_temp)

    def _compile(self, job: tuple[Extension, str]) -> None:
        extension, source = job
        code, flags = Path(source).read_text("utf-8"), extension.extra_compile_args
        build_object(
            Path(*self._objects(source)),
            (code, self._declarations.used_by(code), flags, self._toolchain),
            lambda: self.compiler.compile(
                [source], self.build_temp, include_dirs=extension.include_dirs, extra_postargs=flags
            ),
        )

    def _link(self, extension: Extension) -> None:
        self.compiler.link_shared_object(
            self._objects(*extension.sources),
            self.get_ext_fullpath(extension.name),
            extra_postargs=extension.extra_link_args,
        )
