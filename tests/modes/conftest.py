import pytest

from support.profiler import Profiler


@pytest.fixture
def any_loader(tmp_path):
    """A profiler for the tests that need not run once with each loader."""
    with Profiler(tmp_path) as profiler:
        yield profiler
