import os

import pytest

from support.profiler import Profiler
from support.tools import lacking
from support.tracer import Tracer


@pytest.fixture(autouse=True)
def _needs_root():
    if os.geteuid():
        lacking("root")


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path, "libbpf") as profiler:
        yield profiler


@pytest.fixture
def tracer(tmp_path):
    with Tracer(tmp_path, "libbpf") as tracer:
        yield tracer
