"""The Go programs that the arm64 guest captures."""

import shlex

from support.golang import CHAINS, VERSIONS, go_build
from support.tools import CROSS_GCC

GUEST = "arm64"


def compile_for(guest, folder):
    if guest == GUEST:
        go_build(VERSIONS[-1], folder / "go", GOARCH="arm64", CC=CROSS_GCC["arm64"])


def command(guest):
    """Each goes by the name of its case. Lazy binding is slow here, and has wrong tables."""
    if guest != GUEST:
        return ""
    links = "; ".join(f"ln -s /opt/go /tmp/go-{case}" for case in CHAINS)
    script = "; ".join(f"LD_BIND_NOW=1 /tmp/go-{case} {case} 700" for case in CHAINS)
    recorder = f"ebpfprof -F 199 --raw go.capture -- sh -c {shlex.quote(script)}"
    return f"{links}; {recorder} >go.out 2>go.err; echo $? >go.status"
