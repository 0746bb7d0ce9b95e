"""Our own resource limits."""

import resource
from contextlib import suppress


def lift_limit(which: int) -> None:
    """As far as we may."""
    hard = resource.getrlimit(which)[1]
    for limit in (hard, resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(which, (limit, limit))
