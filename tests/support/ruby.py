"""Builds of Ruby, and its frames in a profile."""

import pytest

from support.runtimes import conda, matrix
from support.tools import tool

NEWEST = "4.0 --yjit"
BUILDS = ["debian", "3.1.0", "3.2", "3.3", "3.3 --yjit", "3.4", "3.4 --yjit", "4.0", NEWEST]
each_build = pytest.mark.parametrize("ruby", matrix(*BUILDS, default=["debian", NEWEST]))


def command_of(ruby):
    """Debian's build is stripped. It has no YJIT."""
    version, *options = ruby.split()
    program = tool("/usr/bin/ruby") if ruby == "debian" else conda(f"ruby={version}") / "bin/ruby"
    return [program, *options]


def ruby_frames(recorded, stack):
    """The names of Ruby's frames and of the library's functions, root first."""
    frames = zip(reversed(stack.user), stack.locations[len(stack.kernel) :], strict=False)
    own = [n for n, at in frames if n.startswith("native_") or recorded.file_of(at) == "[ruby]"]
    return own[::-1]
