from functools import cache

import pytest

from oracle.builds import Build, compile_build
from oracle.trace import trace


@pytest.fixture(scope="package")
def traced(tmp_path_factory):
    """traced(TARGET) returns a program built by gcc -Os, and its steps."""

    @cache
    def build_and_trace(target):
        build = Build(target, "gcc", "Os", keeps_frame_pointers=False)
        program = compile_build(build, tmp_path_factory.mktemp(target))
        return program, trace(program, ["0"]).steps

    return build_and_trace
