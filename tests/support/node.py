"""Builds of Node for tests, and the chains that its test programs make."""

from collections import Counter

from support.debian import debian
from support.runtimes import conda
from support.tools import PROGRAMS, tool

SCRIPTS = PROGRAMS / "node"
VERSIONS = ["18", "20", "22", "24", "26"]
NEWEST = VERSIONS[-1]
CALLERS = ("main", "outer", "each", "middle", "addon_call", "inner", "addon_forward")
SPINNING = (*CALLERS, "native_spin", "native_leaf")
MAP_FLAGS = ("--perf-basic-prof", "--interpreted-frames-native-stack")


def node(version=NEWEST):
    """The words that start it. Debian's have a stripped libnode, and need files in /usr/share."""
    if version in ("bookworm", "sid"):
        root = debian(version, "amd64", "nodejs")
        script = """
            mount --bind "$0/usr/share/nodejs" /usr/share/nodejs
            lib="$0/usr/lib/x86_64-linux-gnu"
            exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$0/usr/bin/node" "$@"
        """
        return "unshare", "--mount", "sh", "-ec", script, root
    return (tool("node") if version == "host" else conda(f"nodejs={version}") / "bin" / "node",)


def is_own(name):
    return name in CALLERS or name.startswith("native_")


def chains(recorded, leaf, is_shown=is_own):
    """Counts the samples through `leaf` by outcome and chain, with inlined functions."""
    counts = Counter()
    for stack in recorded.stacks:
        names = [frame.name for frame in recorded.source(stack)]
        if leaf in names:
            outcome = stack.labels.get("unwind", "complete")
            counts[outcome, *filter(is_shown, names[: names.index(leaf) + 1])] += stack.samples
    return counts


def assert_chain(recorded, chain, at_least=50, share=0.99, is_shown=is_own):
    counts = chains(recorded, chain[-1], is_shown)
    assert counts["complete", *chain] >= max(at_least, share * counts.total()), counts
