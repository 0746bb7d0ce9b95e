"""Recording a pid, a command, or the caller itself."""

import os
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from ebpfprof.api.link import PAUSE, RESUME, STOP, Link
from ebpfprof.api.paths import paths_of
from ebpfprof.errors import ProfilerError

if TYPE_CHECKING:
    from ebpfprof.api.profiles import Profile

_FLAG_AT_FAULT = re.compile(r"^(?:-\w/)?--([a-z-]+):")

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
    jit_maps: Literal["auto", "on", "off"] = "auto",
    ask_dotnet: bool = False,
    raw: str | os.PathLike[str] | None = None,
) -> "Recording":
    """Starts to record one of the first four, or else this process. Returns once sampling is on.

    The keywords are the options of `ebpfprof record`, with its defaults and the privileges that
    it needs. `duration` is in seconds.
    """
    targets = [pid is not None, command is not None, cgroup is not None, all_processes]
    if sum(targets) > 1:
        raise ProfilerError("there are several targets: give pid, command, cgroup or all_processes")
    if command is not None and (isinstance(command, str | os.PathLike) or not command):
        raise ProfilerError(f"{command!r} is no command: give a list, such as ['make', '-j8']")
    if duration is not None and not (isinstance(duration, SupportsFloat) and duration > 0):
        raise ProfilerError(f"duration: {duration!r} is no duration: give seconds, such as 1.5")
    pids = [pid] if isinstance(pid, int) else pid if any(targets) else [os.getpid()]
    values = {
        "pid": None if pids is None else ",".join(map(str, pids)),
        "cgroup": cgroup,
        "user": user,
        "duration": None if duration is None else f"{duration:.9f}",
        "mode": mode,
        "frequency": frequency,
        "event": event,
        "sample-bytes": sample_bytes,
        "stack-limit": stack_limit,
        "ring-size": ring_size,
        "loader": loader,
        "jit-maps": jit_maps,
        "raw": None if raw is None else os.path.abspath(raw),
    }
    switches = {
        "all": all_processes,
        "no-children": not children,
        "no-inline": not inline,
        "paused": paused,
        "ask-dotnet": ask_dotnet,
    }
    arguments = [
        *(f"--{name}={value}" for name, value in values.items() if value is not None),
        *(f"--{name}" for name, is_on in switches.items() if is_on),
        *(f"--debug-dir={folder}" for folder in paths_of(debug_dirs)),
        *(["--", *paths_of(command)] if command else []),
    ]
    ends_with_caller = not any(targets) and duration is None
    return Recording(Link(arguments, shares_streams=bool(command)), ends_with_caller)


class Recording:
    """One that `record` has started. Leaving its `with` block stops it. Any thread may use it."""

    def __init__(self, link: Link, ends_with_caller: bool) -> None:
        self._link, self._ends_with_caller = link, ends_with_caller
        self._profile: Profile | None = None
        self._outcome: dict[str, Any] = {}
        self._lock = RLock()
        self._helpers: set[int] = set()  # of other recordings; they are children of the caller
        with _recordings_lock:
            for other in _recordings:
                if other._profile is None:
                    other._helpers.add(link.process.pid)
                    self._helpers.add(other._link.process.pid)
            _recordings.add(self)
        try:
            self._command_pid = link.await_greeting()
        except BaseException as error:
            link.close()
            if isinstance(error, ProfilerError):
                raise ProfilerError(_FLAG_AT_FAULT.sub(_as_keyword, str(error))) from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if os.getpid() == self._link.owner:
            with suppress(*([ProfilerError] if kind else [])):  # the block's own error comes first
                self.stop()

    def pause(self) -> None:
        """Once this returns, nothing is weighed until `resume`."""
        self._own_link().order(PAUSE)

    def resume(self) -> None:
        """Once this returns, all is weighed again."""
        self._own_link().order(RESUME)

    def stop(self) -> "Profile":
        """Ends the recording now, unless it has ended. A launched command runs on."""
        self._own_link().send(STOP)
        return self._collect()

    def wait(self) -> "Profile":
        """Waits for the duration to pass or the target to exit, and for a command to exit."""
        link = self._own_link()
        if self._ends_with_caller and self._profile is None:
            raise ProfilerError("a process cannot wait for its own end: call stop()")
        profile = self._collect()
        link.process.wait()
        return profile

    @property
    def profile(self) -> "Profile":
        """After the `with` block, `stop` or `wait`."""
        if self._profile is None:
            raise ProfilerError("the recording has no result yet: call stop() or wait() first")
        return self._profile

    @property
    def stats(self) -> Mapping[str, Any]:
        """What `--stats` writes: counts, losses, and why stacks are incomplete."""
        return dict(self._ended()["stats"])

    @property
    def notes(self) -> tuple[str, ...]:
        """What the command line would have said of losses and shortfalls."""
        return tuple(self._ended()["notes"])

    @property
    def command_pid(self) -> int | None:
        """That of a launched command."""
        return self._command_pid or None

    @property
    def exit_status(self) -> int | None:
        """A launched command's, as a shell gives it; None until `wait` has returned."""
        return self._link.process.returncode if self._command_pid else None

    def _ended(self) -> dict[str, Any]:
        _ = self.profile
        return self._outcome

    def _own_link(self) -> Link:
        if os.getpid() != self._link.owner:
            raise ProfilerError("a fork cannot steer its parent's recording: do that in the parent")
        return self._link

    def _collect(self) -> "Profile":
        with self._lock:
            if self._profile is None:
                self._outcome, message = self._link.await_outcome()
                # Only now, or the imports would be in the caller's own profile.
                from ebpfprof.api.profiles import Profile  # noqa: PLC0415
                from ebpfprof.profile.comments import RUN, with_extent  # noqa: PLC0415
                from ebpfprof.profile.readers.pprof_reader import decode  # noqa: PLC0415
                from ebpfprof.report.filters import filtered  # noqa: PLC0415

                strangers = [f"pid!={pid}" for pid in tuple(self._helpers)]
                data = filtered(decode(message), labels=strangers)
                # A caller that records itself stops when its work is done, however long that took.
                self._profile = Profile(with_extent(data, RUN) if self._ends_with_caller else data)
                if not self._command_pid:
                    self._link.close()
            return self._profile


def _as_keyword(flag: re.Match[str]) -> str:
    return {"debug-dir": "debug_dirs"}.get(flag[1], flag[1].replace("-", "_")) + ":"
