from functools import cache
from pathlib import Path

import pytest

pytest.register_assert_rewrite("guests.boot", "guests.cases")

from guests.boot import Boot  # noqa: E402
from guests.machines import jobs_of  # noqa: E402


def pytest_itemcollected(item):
    """Any test may be the first of its guest, and wait for downloads, the boot and all jobs."""
    if item.path.is_relative_to(Path(__file__).parent):
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def boot(request, tmp_path_factory):
    """boot(GUEST) returns the results of that guest's only boot."""

    @cache
    def boot_once(guest):
        share = tmp_path_factory.mktemp(guest) / "a space, a comma"
        return Boot(guest, jobs_of(guest, request.config.getoption("--full")), share)

    return boot_once
