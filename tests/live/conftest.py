import os

import pytest

from support.profiler import Profiler
from support.tools import lacking
from support.tracer import Tracer


@pytest.fixture(autouse=True)
def _needs_root():
    if os.geteuid():
        lacking("root")


@pytest.fixture(params=["libbpf", "bcc"])
def profiler(request, tmp_path):
    with Profiler(tmp_path, request.param) as profiler:
        yield profiler


@pytest.fixture
def tracer(request, tmp_path):
    """Under libbpf, unless a test asks for `both_loaders`."""
    with Tracer(tmp_path, getattr(request, "param", "libbpf")) as tracer:
        yield tracer
