"""Builds the BPF objects and the protobuf descriptors. Needs the build tools.

python -m build_support.generated [PACKAGE]  writes them into that folder; default: the checkout's
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from build_support.objects import build_object, run_in_parallel

# The JITs of Linux 5.10 all support version 2 of the instruction set. libbpf needs the BTF of -g.
BPF_FLAGS = "-target bpfel-freestanding -mcpu=v2 -O2 -g -fno-sanitize=all -fno-unwind-tables"


def generate(package: Path) -> None:
    try:
        build_bpf(package / "capture" / "bpf_files")
        for folder in {path.parent for path in Path("ebpfprof").glob("*/*.proto")}:
            build_descriptor(folder, package / folder.name / f"{folder.name}.descriptor")
    except subprocess.CalledProcessError:
        sys.exit(1)  # the compiler has printed the error


def build_bpf(output: Path) -> None:
    """The objects are for libbpf. The source is copied for bcc, and to detect stale objects."""
    headers = sorted(Path("arch").glob("*/registers.h"))
    contents = [(path, path.read_bytes()) for path in sorted(Path("bpf").rglob("*.[ch]"))]
    compiler = [sys.executable, "-m", "ziglang", "cc", *BPF_FLAGS.split()]
    inputs = (contents, BPF_FLAGS, version("ziglang"))

    # In a temporary folder, so that a failed build never leaves new source beside old objects.
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(shutil.copytree("bpf", f"{scratch}/bpf"))
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        for header in headers:
            (staged / header.parent.name).mkdir()
            shutil.copy(header, staged / header.parent.name)

        def compile_source(job: tuple[Path, Path]) -> None:
            arch, source = job
            target = staged / arch.name / f"{source.stem}.o"
            command = [*compiler, f"-I{arch}", "-c", source, "-o", target]
            key = (job, (arch / "registers.h").read_bytes(), inputs)
            build_object(target, key, lambda: subprocess.check_call(command, env=environment))

        jobs = [(header.parent, source) for header in headers for source in Path("bpf").glob("*.c")]
        run_in_parallel("compiling BPF", compile_source, jobs)
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(staged, output)


def build_descriptor(folder: Path, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    sources = sorted(path.name for path in folder.glob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}"]
    subprocess.run([*protoc, f"--descriptor_set_out={output}", *sources], check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1] if sys.argv[1:] else "ebpfprof"))
