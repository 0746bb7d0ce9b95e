"""PHP-Parser parses and prints its own source, in Debian's PHP."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import TEST_PROGRAMS, await_lines, running


def debian(*packages: str) -> Path:
    """Unpacks Debian's packages, in the same place as the tests do."""
    sys.path.append(str(TEST_PROGRAMS.parent))
    from support.debian import debian as unpack  # noqa: PLC0415 - it imports pytest

    return unpack("bookworm", "amd64", *packages)


@contextmanager
def php_parser(_folder: Path) -> Iterator[int]:
    library = debian("php8.2-fpm", "php-parser", "php-excimer") / "usr/share/php"
    php = ("php", "-n", "-dextension=tokenizer", "-dextension=ctype")
    command = (*php, TEST_PROGRAMS / "php" / "parser.php", library, "1000000")
    with running(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process.pid
