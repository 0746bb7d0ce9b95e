"""compile.py SOURCE PROGRAM,... CFLAG...: prints each program's instructions, as JSON.

It runs under the system's Python, which may be old, and needs no privilege.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

NO_BCC = 3

# bcc requires kernel headers. kconfig.h is enough, if these exist as empty files.
EMPTY_HEADERS = (
    "asm/page.h",
    "linux/bpf_common.h",
    "linux/log2.h",
    "linux/types.h",
    "linux/version.h",
    "uapi/linux/bpf.h",
    "uapi/linux/if_ether.h",
    "uapi/linux/if_packet.h",
    "uapi/linux/ptrace.h",
)


def write_headers(include: Path) -> None:
    for name in EMPTY_HEADERS:
        (include / name).parent.mkdir(parents=True, exist_ok=True)
        (include / name).touch()
    shutil.copy(Path(__file__).with_name("kconfig.h"), include / "linux")


def main() -> int:
    source, programs, *flags = sys.argv[1:]
    try:
        from bcc import BPF  # noqa: PLC0415
    except (ImportError, OSError):
        return NO_BCC
    with tempfile.TemporaryDirectory() as kernel_source:
        write_headers(Path(kernel_source, "include"))
        os.environ["BCC_KERNEL_SOURCE"] = kernel_source
        module = BPF(text=Path(source).read_bytes(), cflags=flags)
    print(json.dumps({name: module.dump_func(name).hex() for name in programs.split(",")}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
