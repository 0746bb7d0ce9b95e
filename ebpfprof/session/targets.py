"""Opens the running processes that a recording was asked for."""

from ebpfprof.capture.targets import AllProcesses, RunningProcesses, Target


def running_target(pids: list[int], cgroup: str | None) -> Target:
    """With neither pids nor a cgroup, the target is every process."""
    if cgroup is not None:
        from ebpfprof.capture.cgroups.target import Cgroup  # noqa: PLC0415 - few runs need it

        return Cgroup(cgroup)
    return RunningProcesses(pids) if pids else AllProcesses()
