from functools import cache

import pytest

pytest.register_assert_rewrite("guests.visit")

from guests.visit import Visit  # noqa: E402


@pytest.fixture(scope="session")
def visit(tmp_path_factory):
    """visit(GUEST) boots it, once."""
    return cache(lambda guest: Visit(guest, tmp_path_factory.mktemp(guest) / "a space, a comma"))
