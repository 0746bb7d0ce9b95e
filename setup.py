"""Builds what is not in git: the BPF objects, the protobuf descriptors and the compiled modules."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Command, Extension, setup
from setuptools.command.build import build

# The line that marks a module that runs per sample, per frame or per distinct address.
HOT_MARKER = "\n# Compiled with mypyc.\n"

# Compiled modules need it at run time; pyproject.toml installs it on these.
CPUS_WITH_LIBRT = ("x86_64", "aarch64")

# The JITs of Linux 5.10 all know version 2 of the instruction set. libbpf needs the BTF of -g.
BPF_FLAGS = "-target bpfel-freestanding -mcpu=v2 -O2 -g -fno-sanitize=all -fno-unwind-tables"


class BuildGeneratedFiles(Command):
    def initialize_options(self) -> None:
        self.build_lib = ""
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        package = Path("." if self.editable_mode else self.build_lib, "ebpfprof")
        build_bpf(package / "capture" / "bpf_files")
        build_descriptor(package, Path("profile"))
        build_descriptor(package, Path("export"))


class Build(build):
    sub_commands = (*build.sub_commands, ("build_generated_files", None))


def build_bpf(output: Path) -> None:
    """The objects are for libbpf; the source goes along for bcc."""
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree("bpf", output)
    for header in Path("arch").glob("*/registers.h"):
        folder = output / header.parent.name
        folder.mkdir()
        shutil.copy(header, folder)
        with tempfile.TemporaryDirectory() as cache:
            compiler = [sys.executable, "-m", "ziglang", "cc", *BPF_FLAGS.split()]
            for source in Path("bpf").glob("*.c"):
                target = folder / f"{source.stem}.o"
                subprocess.run(
                    [*compiler, f"-I{header.parent}", "-c", source, "-o", target],
                    env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
                    check=True,
                )


def build_descriptor(package: Path, folder: Path) -> None:
    """One for all of a folder's .proto files, named after the folder."""
    sources = sorted(path.name for path in Path("ebpfprof", folder).glob("*.proto"))
    output = package / folder / f"{folder.name}.descriptor"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-Iebpfprof/{folder}"]
    subprocess.run([*protoc, f"--descriptor_set_out={output}", *sources], check=True)


def can_build_extensions() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    flags = [f"-I{sysconfig.get_path('include')}", "-shared", "-fPIC", "-xc", "-", "-o"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            probe = [*compiler, *flags, f"{folder}/probe.so"]
            subprocess.run(probe, input=b"#include <Python.h>\n", capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return False
    return True


def compiled_modules() -> list[Extension]:
    """None for an editable install, where they would hide every edit."""
    if "bdist_wheel" not in sys.argv or os.environ.get("EBPFPROF_PURE"):
        return []
    if platform.machine() not in CPUS_WITH_LIBRT:
        return []
    if not can_build_extensions():
        print("No C compiler or no Python.h: ebpfprof will run uncompiled.", file=sys.stderr)
        return []
    from mypyc.build import mypycify  # noqa: PLC0415 - slow, and often not needed

    sources = sorted(Path("ebpfprof").rglob("*.py"))
    paths = [str(path) for path in sources if HOT_MARKER in path.read_text("utf-8")]
    # The run-time dependencies are not installed here, so their types are unknown.
    lenient = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    level = os.environ.get("MYPYC_OPT_LEVEL", "2")
    extensions = mypycify(
        [*lenient, *paths], opt_level=level, debug_level="0", group_name="ebpfprof.hot"
    )
    for extension in extensions:
        # Lets the compiler inline one compiled function into another.
        extension.extra_compile_args = [*extension.extra_compile_args, "-fvisibility=hidden"]
    return extensions


setup(
    cmdclass={"build": Build, "build_generated_files": BuildGeneratedFiles},
    ext_modules=compiled_modules(),
)
