"""Attaches to each target the probes of the files that it maps, as soon as perf reports them."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.rings.sideband import SidebandDecoder
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Executed, Exited, Forked, Mapped, ProcessEvent
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs
from ebpfprof.process.table import ProcessLifetimes
from ebpfprof.uprobes.attaching.files import (
    PlanReturn,
    ProbedFile,
    ProbedFiles,
    mapping_at,
    settings_of,
)
from ebpfprof.uprobes.attaching.gaps import ProbeGap, ProbeGaps
from ebpfprof.uprobes.attaching.links import GONE, TOO_MANY_REMEDY, Attachment, UprobeLinks, attach
from ebpfprof.uprobes.attaching.return_probes import ReturnProbes

MAX_PROCESSES = 1024  # each hit checks the link of every process on that instruction

_EXEC_NS = 100_000_000
_USE_CHECK_S = 0.9
_UNUSED_KEPT_S = 1.5
_MAY_BE_DROPPED = "a main thread exited, after which the kernel may drop its process's probes"


class _ProbedProcess:
    def __init__(self) -> None:
        self.attached: dict[ProbedFile, Attachment] = {}
        self.has_leader = True  # probes survive an exec while the main thread lives
        self.leader_exited_at = 0  # reset once it has been reported
        self.mapped: dict[ProbedFile, Mapped] = {}


class ProbeAttacher:
    """Runs in its own thread, since a target's events are missed until its probes are attached."""

    def __init__(
        self,
        files: ProbedFiles,
        links: UprobeLinks,
        returns: ReturnProbes,
        host_files: HostFiles,
        targets: pid_filter.PidFilter,
    ) -> None:
        self.gaps = ProbeGaps()
        self.returns = returns
        self._files = files
        self._links = links
        self._host_files = host_files
        self._targets = targets
        self._sideband = SidebandDecoder(targets, None, has_all_forks=True)
        self._lifetimes = ProcessLifetimes()
        self._processes: dict[int, _ProbedProcess] = {}
        self._records: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="attacher", daemon=True)
        self._failure: Exception | None = None
        self._started_at = 0
        self._used_at: dict[ProbedFile, float] = {}  # of those that keep a mount busy
        self._use_check_due = 0.0
        self._is_wanted: Callable[[int], bool] | None = None

    def on_records(self, records: bytes, has_gap: bool) -> None:
        self._records.put((records, has_gap))

    def expect(self, pid: int, files: Iterable[ProbedFile]) -> None:
        """Attaches probes before the start, for files that the process has yet to map."""
        self._attach_all(pid, self._processes.setdefault(pid, _ProbedProcess()), list(files))

    def add(self, pid: int) -> None:
        with self._lock:
            self._add_from_proc(pid)

    def add_return_site(self, plan: PlanReturn, pid: int, address: int) -> None:
        if (mapped := mapping_at(pid, address)) is None:
            return
        offset = address - mapped.start + mapped.file_offset
        with self._lock:
            if pid not in self._processes or self.returns.has(pid, offset):
                return
            self._drop_rewritten()
            if (opened := self._host_files.open_mapped(mapped, pid)) is None:
                return
            site = self._files.get_return_site(opened, mapped.path, offset, plan, settings_of(pid))
            if site:
                self._on_mapped(pid, {site[0]: mapped}, time.monotonic_ns(), "load")
                self.returns.add(pid, *site)

    def start(self) -> None:
        self._started_at = time.monotonic_ns()
        self._thread.start()

    def attach_only(self, is_wanted: Callable[[int], bool] | None) -> None:
        """Keeps only the probes whose cookies pass `is_wanted`. None restores all of them."""
        with self._lock:
            self._is_wanted = is_wanted
            self._drop_rewritten()
            self.returns.set_paused(is_wanted is not None)
            for pid, process in self._processes.items():
                for file, old in list(process.attached.items()):
                    if not old.failure and old.is_partial == (is_wanted is None):
                        self._replace(pid, process, file)

    def refresh(self) -> None:
        """Also raises the exception that ended the thread, if any."""
        if self._failure:
            raise self._failure
        if self._lock.acquire(blocking=False):
            try:
                self._drop_rewritten()
                self._drop_unused()
                self._report_leaderless()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Processes the remaining records first, so that their gaps are reported."""
        if self._thread.is_alive():
            self._records.put(None)
            self._thread.join()
        self._report_leaderless()
        for pid in list(self._processes):
            self._forget(pid)

    def _run(self) -> None:
        try:
            while batch := self._records.get():
                records, has_gap = batch
                with self._lock:
                    for event in self._sideband.decode(records):
                        self._on_event(event, "load")
                    if has_gap:
                        self._rescan_proc()
        except Exception as error:
            self._failure = error

    def _add_from_proc(self, pid: int) -> None:
        events = procfs.snapshot(pid, time.monotonic_ns())
        # The program comes last: which of its calls need probes depends on its libraries.
        indexes = [n for n, event in enumerate(events) if isinstance(event, Mapped)]
        if indexes:
            events.insert(indexes[-1], events.pop(indexes[0]))
        for event in events:
            self._on_event(event, "move")

    def _rescan_proc(self) -> None:
        alive = set(filter(self._targets.of, procfs.process_ids()))
        for pid in self._processes.keys() - alive:
            self._forget(pid)
        for pid in alive:
            with suppress(PermissionError):
                self._add_from_proc(pid)

    def _on_event(self, event: ProcessEvent, cause: str) -> None:
        pid = event.pid
        if isinstance(event, Forked) and self._is_left_out(event):
            self._clear_inherited(pid, event.parent)
            return
        process = self._processes.get(pid, _ProbedProcess())
        if self._lifetimes.ends_a_run(event):
            if isinstance(event, Executed) and process.has_leader:
                process.mapped.clear()
            else:
                self._forget(pid)
        elif isinstance(event, Exited) and event.tid == pid:
            process.has_leader, process.leader_exited_at = False, event.time
        if isinstance(event, Mapped) and event.inode:
            self._drop_rewritten()
            try:
                opened = self._host_files.open_mapped(event, pid)
                settings = partial(settings_of, pid)
                if opened and (file := self._files.get(opened, event.path, settings)):
                    self._on_mapped(pid, {file: event}, event.time, cause)
            except StalledError:
                self.gaps.add_stall(pid, event.path, cause)
        elif isinstance(event, Forked) and event.parent != pid and event.parent in self._processes:
            parent = self._processes[event.parent]
            self._on_mapped(pid, parent.mapped, event.time, "fork")
            # A child of a shell or a wrapper is about to run what was expected of its parent.
            self._attach_all(pid, self._processes[pid], list(parent.attached))
            self.returns.inherit(pid, event.parent)

    def _is_left_out(self, fork: Forked) -> bool:
        parent_flags = self._targets.of(fork.parent)
        is_followed = self._targets.of(fork.pid) or parent_flags & pid_filter.CHILDREN
        return bool(parent_flags) and not is_followed

    def _clear_inherited(self, pid: int, parent: int) -> None:
        """Removes the breakpoints that a child that is not a target has inherited.

        The kernel removes unused breakpoints when a link is closed. Without links, it removes each
        at its first hit.
        """
        if self._links.is_multi and parent in self._processes:
            for file in self._processes[parent].attached:
                self._links.detach(attach(self._links, pid, file, file.cookies).descriptors)
            self.returns.inherit(pid, parent)
            self.returns.forget(pid)
            self.returns.probed_intervals.pop(pid, None)

    def _on_mapped(self, pid: int, files: dict[ProbedFile, Mapped], since: int, cause: str) -> None:
        process = self._processes.setdefault(pid, _ProbedProcess())
        fresh = [file for file in files if file not in process.mapped and not file.is_auxiliary]
        process.mapped |= files
        self._used_at |= {file: time.monotonic() for file in files if file.keeps_a_mount_busy}
        self._attach_all(pid, process, list(process.mapped))
        for file in fresh:
            _, attached_at, failure, _, is_partial = process.attached[file]
            late_by = attached_at - max(since, self._started_at)
            if failure or (self._started_at and late_by > 0 and not is_partial):
                self.gaps.add(ProbeGap(pid, file.path, cause, 0 if failure else late_by, failure))

    def _attach_all(self, pid: int, process: _ProbedProcess, files: list[ProbedFile]) -> None:
        if not all(file.is_auxiliary for file in files):
            for file in sorted(files, key=lambda file: file.is_auxiliary):
                if file not in process.attached:
                    process.attached[file] = self._attach(pid, file)
                    if not process.attached[file].failure:
                        self.returns.add(pid, file, file.returns)

    def _attach(self, pid: int, file: ProbedFile) -> Attachment:
        cookies, is_wanted = file.cookies, self._is_wanted
        if is_wanted:
            cookies = {offset: cookie for offset, cookie in cookies.items() if is_wanted(cookie)}
        if sum(bool(each.attached) for each in self._processes.values()) > MAX_PROCESSES:
            failure = f"at most {MAX_PROCESSES:,} processes can have probes"
            attachment = Attachment([], 0, failure, TOO_MANY_REMEDY)
        else:
            attachment = attach(self._links, pid, file, cookies)
        if attachment.remedy and not self._started_at and not file.is_auxiliary:
            raise ProfilerError(f"{attachment.failure}: {attachment.remedy}")
        return attachment

    def _replace(self, pid: int, process: _ProbedProcess, file: ProbedFile) -> None:
        """The new probes come first, so that no hit falls in between."""
        old, new = process.attached[file], self._attach(pid, file)
        if not new.failure:
            process.attached[file] = new
            self._links.detach(old.descriptors)
        elif old.is_partial and new.failure != GONE and not file.is_auxiliary:
            self.gaps.add(ProbeGap(pid, file.path, "pause", 0, new.failure))

    def _drop_rewritten(self) -> None:
        for file in self._files.pop_rewritten():
            for pid, process in self._processes.items():
                if file in process.mapped and not file.is_auxiliary:
                    self.gaps.add_loss(pid, file.path, "load", "the file was overwritten")
            self._remove(file)

    def _drop_unused(self) -> None:
        """A probe keeps its file's mount busy, and perf reports no munmap."""
        now = time.monotonic()
        if now < self._use_check_due:
            return
        self._use_check_due = now + _USE_CHECK_S
        for file, used_at in list(self._used_at.items()):
            if any(
                file in process.mapped and self._host_files.is_mapped(process.mapped[file], pid)
                for pid, process in self._processes.items()
            ):
                self._used_at[file] = now
            elif now > used_at + _UNUSED_KEPT_S:
                self._remove(file)
                file.close()

    def _remove(self, file: ProbedFile) -> None:
        self._used_at.pop(file, None)
        for pid, process in self._processes.items():
            self.returns.forget(pid, file)
            process.mapped.pop(file, None)
            if attachment := process.attached.pop(file, None):
                self._links.detach(attachment.descriptors)

    def _report_leaderless(self) -> None:
        """Waits a moment, since the main thread also exits first in exit_group and in an exec."""
        settled = time.monotonic_ns() - _EXEC_NS
        for pid, process in self._processes.items():
            if 0 < process.leader_exited_at < settled:
                process.leader_exited_at = 0
                for file in process.mapped if procfs.outlives_leader(pid) else ():
                    if not file.is_auxiliary and not process.attached[file].failure:
                        self.gaps.add_loss(pid, file.path, "exit", _MAY_BE_DROPPED)

    def _forget(self, pid: int) -> None:
        self.returns.forget(pid)
        for attachment in self._processes.pop(pid, _ProbedProcess()).attached.values():
            self._links.detach(attachment.descriptors)
