import os

import pytest

from support.profiler import Profiler
from support.tools import lacking


@pytest.fixture(autouse=True)
def _needs_root():
    if os.geteuid():
        lacking("root")


@pytest.fixture(params=["libbpf", "bcc"])
def profiler(request, tmp_path):
    with Profiler(tmp_path, request.param) as profiler:
        yield profiler
