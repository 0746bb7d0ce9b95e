"""How the store and the spool write a file whole or not at all."""

import os
from collections.abc import Iterable
from contextlib import suppress

from ebpfprof import sudo


def write(path: str, draft: str, chunks: Iterable[bytes], mode: int, is_synced: bool) -> None:
    """A kill leaves `draft` behind, so its name has to be one that the next start looks for."""
    with suppress(FileNotFoundError):
        os.unlink(draft)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            sudo.hand_over_empty(draft)
            file.writelines(chunks)
            if is_synced:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
