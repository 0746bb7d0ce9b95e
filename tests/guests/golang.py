"""The Go programs that run during the arm64 guest's capture."""

from support.golang import CHAINS, VERSIONS, go_build
from support.tools import CROSS_GCC

GUEST = "arm64"


def compile_for(guest, folder):
    if guest == GUEST:
        go_build(VERSIONS[-1], folder / "go", GOARCH="arm64", CC=CROSS_GCC["arm64"])


def commands(guest):
    """Each goes by the name of its case. Lazy binding is slow here, and has wrong tables."""
    if guest != GUEST:
        return []
    return [
        f"ln -s /opt/go /tmp/go-{case}; LD_BIND_NOW=1 /tmp/go-{case} {case} 700 >/dev/null"
        for case in CHAINS
    ]
