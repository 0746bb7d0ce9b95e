"""Tells when a process's run of a program is over."""

from ebpfprof.events import Executed, Exited, Forked, ProcessEvent


class Lives:
    def __init__(self) -> None:
        self._threads: dict[int, set[int]] = {}

    def ends_a_run(self, event: ProcessEvent) -> bool:
        """By an exec, by the last thread's exit, or by the pid passing to another process."""
        pid = event.pid
        if isinstance(event, Executed) or (isinstance(event, Forked) and event.parent != pid):
            self._threads[pid] = {pid}
            return True
        if isinstance(event, Forked):
            self._threads.setdefault(pid, {pid}).add(event.tid)
        elif isinstance(event, Exited) and pid in self._threads:
            self._threads[pid].discard(event.tid)
            if not self._threads[pid]:
                del self._threads[pid]
                return True
        return False
