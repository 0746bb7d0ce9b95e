"""Paths as callers give them."""

import os
from collections.abc import Sequence


def paths_of(given: Sequence[str | os.PathLike[str]] | os.PathLike[str]) -> list[str]:
    """To a type checker, one text is a sequence of texts too."""
    return [
        os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
