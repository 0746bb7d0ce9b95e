"""Finds the open files that no target maps any more, since they keep mounts and disk space busy.

perf reports no munmap, so /proc is asked, for one user of each mount.
"""

# Compiled with mypyc.

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ebpfprof.events import Mapped
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import HeldFile, Image, Images
from ebpfprof.process.table import ProcessTable

_INTERVAL_S = 0.9  # the rings are read at least once a second
_GRACE_S = 1.5  # for its last samples to be read, or for the next brief process
_FULL_CHECK_S = 5  # of each file, for whether it is deleted or overwritten

IsMapped = Callable[[Mapped, int], bool]  # by a pid


class UnusedFiles:
    def __init__(self, images: Images, processes: ProcessTable) -> None:
        self._images = images
        self._processes = processes
        self._due = self._full_check_due = time.monotonic() + _INTERVAL_S
        self._deleted: set[HeldFile] = set()

    def find(self, is_mapped: IsMapped) -> list[Image]:
        """The images to retire, be it only to open them anew. Call it after each batch."""
        now = time.monotonic()
        if now < self._due:
            return []
        self._due = now + _INTERVAL_S
        files = self._images.held_files()
        is_full_check = now >= self._full_check_due
        if is_full_check:
            self._full_check_due = now + _FULL_CHECK_S
            self._deleted = {file for file in _with_spares(files) if file.is_deleted()}
        maps = partial(self._maps, is_mapped)
        unused = self._without_users(_with_spares(files), maps, now)
        for file in files.values():
            if file.spare in unused:
                file.drop_spare()
        waiting = {image: file for image, file in files.items() if file in unused}
        # The search goes through all processes, so it is made only at first and at last.
        if any(not now - _GRACE_S <= file.unused_since < now for file in waiting.values()):
            self._pass_to_other_users(waiting, maps)
        due = [i for i, f in waiting.items() if not f.user and now > f.unused_since + _GRACE_S]
        return list(dict.fromkeys([*due, *self._images.to_reopen(is_full_check)]))

    def _without_users(self, files: list[HeldFile], maps: IsMapped, now: float) -> set[HeldFile]:
        """It leaves out those whose mounts a target keeps busy anyway."""
        busy: set[int] = set()

        def is_in_the_way(file: HeldFile) -> bool:
            return file in self._deleted or not file.busy_mounts() <= busy

        for file in filter(is_in_the_way, files):
            if file.user and maps(*file.user):
                busy |= file.busy_mounts()
            elif file.user:
                file.user, file.unused_since = None, now
        return {file for file in files if not file.user and is_in_the_way(file)}

    def _pass_to_other_users(self, files: dict[Image, HeldFile], maps: IsMapped) -> None:
        """They may have the same content from another mount, or under another root."""
        for pid in self._processes.sizes():
            space = self._processes.space_of(pid)
            for mapped in space.origins() if not files.keys().isdisjoint(space.images()) else ():
                mapping = space.find(mapped.start)
                file = files.get(mapping.image) if mapping and mapping.image else None
                if not file or file.user or not maps(mapped, pid):
                    continue
                if file in self._deleted and file.inode == mapped.inode:
                    file.user = mapped, pid  # it might not be found again
                else:
                    with suppress(StalledError):
                        self._images.behind(mapped, pid)

    def _maps(self, is_mapped: IsMapped, mapped: Mapped, pid: int) -> bool:
        mapping = self._processes.space_of(pid).find(mapped.start)
        is_on_record = mapping is not None and mapping.origin.inode == mapped.inode
        return is_on_record and is_mapped(mapped, pid)


def _with_spares(files: dict[Image, HeldFile]) -> list[HeldFile]:
    return [*files.values(), *(file.spare for file in files.values() if file.spare)]
