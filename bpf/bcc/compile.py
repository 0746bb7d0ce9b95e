"""compile.py SOURCE PROGRAM,... CFLAG...: prints instructions, as JSON.

It gives those of each program by name, and those of each GLOBAL by the number of the helper
that stands for it in a call.

It runs under the system's Python, which may be old, and needs no privilege.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

NO_BCC = 3
FIRST_NUMBER = 1 << 20  # far above those of real helpers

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


def global_functions(folder: Path) -> "dict[str, int]":
    """Every source file includes all of them, through common.h."""
    text = "".join(header.read_text() for header in sorted(folder.glob("*.h")))
    names = re.findall(r"^(?:GLOBAL|STEP)\((\w+)\)", text, re.MULTILINE)
    names += [f"{name}_64" for name in re.findall(r"^STEP\((\w+)\)", text, re.MULTILINE)]
    return {name: number for number, name in enumerate(names, FIRST_NUMBER)}


def main() -> int:
    source, programs, *flags = sys.argv[1:]
    try:
        from bcc import BPF  # noqa: PLC0415
    except (ImportError, OSError):
        return NO_BCC
    numbers, text = global_functions(Path(source).parent), Path(source).read_text()
    symbols = {name: name for name in programs.split(",")}
    for name, number in numbers.items():
        flags.append(f"-DNUMBER_OF_{name}={number}")
        text += f"int function_{number}(u64 slot) {{ return {name}_body(slot); }}\n"
        symbols[str(number)] = f"function_{number}"
    with tempfile.TemporaryDirectory() as kernel_source:
        write_headers(Path(kernel_source, "include"))
        os.environ["BCC_KERNEL_SOURCE"] = kernel_source
        module = BPF(text=text.encode(), cflags=flags)
    print(json.dumps({key: module.dump_func(name).hex() for key, name in symbols.items()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
