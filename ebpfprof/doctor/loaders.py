"""Checks that each loader can load the real BPF programs. With no target they sample nothing."""

import ctypes
import os
import subprocess
from contextlib import ExitStack

from ebpfprof.capture import preflight
from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.bpf.loaders import BCC_INTERPRETERS, LIBBPF
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.doctor.checks import CheckFailedError, UntriedError
from ebpfprof.doctor.host import load_a_program
from ebpfprof.errors import ProfilerError


def libbpf() -> str:
    try:
        library = ctypes.CDLL(LIBBPF)
    except OSError:
        raise CheckFailedError(f"{LIBBPF} is missing", "install libbpf1 (or libbpf)") from None
    version = f"{library.libbpf_major_version()}.{library.libbpf_minor_version()}"
    _load_with("libbpf")
    return f"version {version} loaded the programs"


def bcc() -> str:
    if not _kernel_loads_programs() and not any(
        map(_has_bcc, filter(os.path.exists, BCC_INTERPRETERS))
    ):
        cure = "install the distribution's python3-bpfcc (or python3-bcc)"
        raise CheckFailedError("it is missing", cure)
    _load_with("bcc")
    return "compiled and loaded the programs"


def _load_with(loader: str) -> None:
    if not _kernel_loads_programs():
        raise UntriedError("it is installed; fix the fatal findings to try loading")
    try:
        with ExitStack() as cleanup:
            BpfPrograms(CaptureOptions(loader=loader), pid_filter.SCOPE_MARKED, cleanup)
    except OSError as error:
        raise preflight.explain_refusal(error) from None
    except ProfilerError as error:
        cause, has_cure, cure = str(error).split(f" {loader}: ", 1)[-1].rpartition("; ")
        raise (
            CheckFailedError(cause, cure) if has_cure else CheckFailedError.from_message(cure)
        ) from None


def _kernel_loads_programs() -> bool:
    """If not, a failure to load is not the loader's fault."""
    try:
        preflight.check_host(CaptureOptions(frequency=1))
        load_a_program()
    except (OSError, ProfilerError):
        return False
    return True


def _has_bcc(interpreter: str) -> bool:
    command = [interpreter, "-I", "-c", "from bcc import BPF"]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return child.returncode == 0
