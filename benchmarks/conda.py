"""What the benchmarks take from conda-forge. They share the tests' installations."""

import sys
from pathlib import Path

GO = "go-nocgo=1.26"
JDK = "openjdk=25"
OLD_JDK = "openjdk=17"
SAMPLY = "samply"


def installed(package: str) -> Path:
    """Its folder, filled on first need."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.runtimes import conda  # noqa: PLC0415 - it brings pytest along

    return conda(package)
