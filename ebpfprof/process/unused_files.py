"""Finds the open files that no target maps any more, since they keep mounts and disk space busy.

perf reports no munmap, so /proc is checked, for one user of each mount.
"""

# Compiled with mypyc.

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ebpfprof.events import Mapped
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image, ImageFile, Images
from ebpfprof.process.table import ProcessTable

_INTERVAL_S = 0.9  # the rings are read at least once a second
_GRACE_S = 1.5  # for a file's last samples to be read, or for the next short-lived process
_FULL_CHECK_S = 5  # how often each file is checked for being deleted or overwritten

IsMapped = Callable[[Mapped, int], bool]  # takes a mapping and a pid


class UnusedFiles:
    def __init__(self, images: Images, processes: ProcessTable) -> None:
        self._images = images
        self._processes = processes
        self._due = self._full_check_due = time.monotonic() + _INTERVAL_S
        self._deleted: set[ImageFile] = set()

    def find(self, is_mapped: IsMapped) -> list[Image]:
        """Returns the images to retire, some only to be reopened. Call it after each batch."""
        now = time.monotonic()
        if now < self._due:
            return []
        self._due = now + _INTERVAL_S
        files = self._images.open_files()
        with_spares = [*files.values(), *(file.spare for file in files.values() if file.spare)]
        is_full_check = now >= self._full_check_due
        if is_full_check:
            self._full_check_due = now + _FULL_CHECK_S
            self._deleted = {file for file in with_spares if file.is_deleted()}
        still_maps = partial(self._still_maps, is_mapped)
        unused = self._without_users(with_spares, still_maps, now)
        for file in files.values():
            if file.spare in unused:
                file.drop_spare()

        waiting = {image: file for image, file in files.items() if file in unused}
        has_just_lost_user = any(file.unused_since == now for file in waiting.values())
        expired = [image for image, file in waiting.items() if now > file.unused_since + _GRACE_S]
        # The search visits all processes, so it is made only as a grace period starts or ends.
        if has_just_lost_user or expired:
            self._find_other_users(waiting, still_maps)
        due = [image for image in expired if not waiting[image].user]
        return list(dict.fromkeys([*due, *self._images.to_reopen(is_full_check)]))

    def _without_users(
        self, files: list[ImageFile], still_maps: IsMapped, now: float
    ) -> set[ImageFile]:
        """Leaves out the files whose mounts a target keeps busy anyway."""
        busy_anyway: set[int] = set()

        def holds_resources(file: ImageFile) -> bool:
            return file in self._deleted or not file.busy_mounts() <= busy_anyway

        for file in filter(holds_resources, files):
            if file.user and still_maps(*file.user):
                busy_anyway |= file.busy_mounts()
            elif file.user:
                file.user, file.unused_since = None, now
        return {file for file in files if not file.user and holds_resources(file)}

    def _find_other_users(self, files: dict[Image, ImageFile], still_maps: IsMapped) -> None:
        """Another process may map the same content, perhaps from another mount or root."""
        for space in self._processes.spaces():
            for mapping in space.mappings:
                mapped, file = mapping.origin, files.get(mapping.image) if mapping.image else None
                if not file or file.user or not still_maps(mapped, space.pid):
                    continue
                if file in self._deleted and file.inode == mapped.inode:
                    file.user = mapped, space.pid  # it might be impossible to open again
                else:
                    with suppress(StalledError):
                        self._images.image_for(mapped, space.pid)

    def _still_maps(self, is_mapped: IsMapped, mapped: Mapped, pid: int) -> bool:
        mapping = self._processes.space_of(pid).find(mapped.start)
        is_in_table = mapping is not None and mapping.origin.inode == mapped.inode
        return is_in_table and is_mapped(mapped, pid)
