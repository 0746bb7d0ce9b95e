"""Opens the running processes that a recording was asked for."""

from ebpfprof.capture.targets import AllProcesses, RunningProcesses, Target


def running_target(pids: list[int], cgroup: str | None) -> Target:
    """With neither pids nor a cgroup, the target is every process."""
    if cgroup is not None:
        from ebpfprof.capture.targets.cgroup import CgroupTarget  # noqa: PLC0415 - few runs need it

        return CgroupTarget(cgroup)
    return RunningProcesses(pids) if pids else AllProcesses()
