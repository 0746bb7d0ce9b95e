"""Recording a pid, a command, or the caller itself."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from ebpfprof.api.link import PAUSE, RESUME, STOP, HelperProcess
from ebpfprof.api.values import paths_of
from ebpfprof.errors import ProfilerError

if TYPE_CHECKING:
    from ebpfprof.api.profiles import Profile

_recordings: "weakref.WeakSet[Recording]" = weakref.WeakSet()
_recordings_lock = RLock()


def record(
    *,
    pid: int | Sequence[int] | None = None,
    command: Sequence[str | os.PathLike[str]] | None = None,
    cgroup: str | None = None,
    all_processes: bool = False,
    user: str | None = None,
    children: bool = True,
    duration: float | None = None,
    paused: bool = False,
    mode: Literal["cpu", "offcpu", "wall", "heap"] = "cpu",
    frequency: int | None = None,
    event: str | None = None,
    sample_bytes: int | None = None,
    stack_limit: int | None = None,
    ring_size: int | None = None,
    inline: bool = True,
    debug_dirs: Sequence[str | os.PathLike[str]] = (),
    loader: Literal["auto", "libbpf", "bcc"] = "auto",
    raw: str | os.PathLike[str] | None = None,
) -> "Recording":
    """Starts a recording, and returns once sampling is on.

    The target is `pid`, `command`, `cgroup` or `all_processes`, and by default this process.
    The keywords are the options of `ebpfprof record`, with the same defaults and required
    privileges. `duration` is in seconds.
    """
    targets = [pid is not None, command is not None, cgroup is not None, all_processes]
    if sum(targets) > 1:
        raise ProfilerError("there are several targets: give pid, command, cgroup or all_processes")
    if command is not None and (isinstance(command, str | os.PathLike) or not command):
        raise ProfilerError(f"invalid command {command!r}: give a list, such as ['make', '-j8']")
    if duration is not None and not (isinstance(duration, SupportsFloat) and duration > 0):
        raise ProfilerError(f"duration: invalid value {duration!r}: give seconds, such as 1.5")
    pids = [pid] if isinstance(pid, int) else pid if any(targets) else [os.getpid()]
    texts = {
        "pid": None if pids is None else ",".join(map(str, pids)),
        "cgroup": cgroup,
        "user": user,
        "duration": None if duration is None else f"{duration:.9f}",
        "mode": mode,
        "frequency": frequency,
        "event": event,
        "sample_bytes": sample_bytes,
        "stack_limit": stack_limit,
        "ring_size": ring_size,
        "loader": loader,
        "raw": None if raw is None else os.path.abspath(raw),
    }
    keywords = {
        **{name: f"{value}" for name, value in texts.items() if value is not None},
        "debug_dirs": paths_of(debug_dirs),
        "all": bool(all_processes),
        "no_children": not children,
        "no_inline": not inline,
        "paused": bool(paused),
    }
    ends_with_caller = not any(targets) and duration is None
    return Recording(HelperProcess(keywords, paths_of(command or [])), ends_with_caller)


class Recording:
    """A recording that `record` has started. Leaving its `with` block stops it. Thread-safe."""

    def __init__(self, helper: HelperProcess, ends_with_caller: bool) -> None:
        self._helper, self._ends_with_caller = helper, ends_with_caller
        self._profile: Profile | None = None
        self._result: dict[str, Any] = {}
        self._lock = RLock()
        self._other_helper_pids: set[int] = set()  # children of the caller, but not its work
        with _recordings_lock:
            for other in _recordings:
                if other._profile is None:
                    other._other_helper_pids.add(helper.process.pid)
                    self._other_helper_pids.add(other._helper.process.pid)
            _recordings.add(self)
        try:
            self._command_pid = helper.wait_until_started()
        except BaseException:
            helper.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if os.getpid() == self._helper.owner:
            with suppress(*([ProfilerError] if kind else [])):  # the block's own error comes first
                self.stop()

    def pause(self) -> None:
        """Once this returns, nothing is sampled until `resume`."""
        self._own_helper().send_and_wait(PAUSE)

    def resume(self) -> None:
        """Once this returns, sampling is on again."""
        self._own_helper().send_and_wait(RESUME)

    def stop(self) -> "Profile":
        """Ends the recording now, unless it has ended. A launched command runs on."""
        self._own_helper().send(STOP)
        return self._collect()

    def wait(self) -> "Profile":
        """Waits for the duration to pass or the target to exit, and for a command to exit."""
        helper = self._own_helper()
        if self._ends_with_caller and self._profile is None:
            raise ProfilerError("a process cannot wait for its own end: call stop()")
        profile = self._collect()
        helper.process.wait()
        return profile

    @property
    def profile(self) -> "Profile":
        """The result, after the `with` block, `stop` or `wait`."""
        if self._profile is None:
            raise ProfilerError("the recording has no result yet: call stop() or wait() first")
        return self._profile

    @property
    def stats(self) -> Mapping[str, Any]:
        """What `--stats` writes: counts, losses, and why stacks are incomplete."""
        return dict(self._ended()["stats"])

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings that the command line would have printed, such as about losses."""
        return tuple(self._ended()["notes"])

    @property
    def command_pid(self) -> int | None:
        """The pid of a launched command."""
        return self._command_pid or None

    @property
    def exit_status(self) -> int | None:
        """A launched command's status, as a shell reports it; None until `wait` has returned."""
        return self._helper.process.returncode if self._command_pid else None

    def _ended(self) -> dict[str, Any]:
        _ = self.profile
        return self._result

    def _own_helper(self) -> HelperProcess:
        if os.getpid() != self._helper.owner:
            raise ProfilerError(
                "a fork cannot control its parent's recording: do that in the parent"
            )
        return self._helper

    def _collect(self) -> "Profile":
        with self._lock:
            if self._profile is None:
                self._result, message = self._helper.wait_for_result()
                # Imported only now, or the imports would show in the caller's own profile.
                from ebpfprof.api.profiles import Profile  # noqa: PLC0415
                from ebpfprof.profile.conventions import RUN, with_extent  # noqa: PLC0415
                from ebpfprof.profile.readers.pprof_reader import decode  # noqa: PLC0415
                from ebpfprof.report.filters import filtered  # noqa: PLC0415

                not_helpers = [f"pid!={pid}" for pid in tuple(self._other_helper_pids)]
                data = filtered(decode(message), labels=not_helpers)
                # A caller that records itself stops when its work is done, however long that took.
                self._profile = Profile(with_extent(data, RUN) if self._ends_with_caller else data)
                if not self._command_pid:
                    self._helper.close()
            return self._profile
