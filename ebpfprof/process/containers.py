"""Extracts the systemd unit, the container and the pod from a cgroup's path."""

import re

# Docker, containerd, CRI-O and podman, under both their cgroupfs and their systemd drivers.
# conmon's cgroup has the id of the container that it monitors, but is outside it.
_CONTAINER = re.compile(r"(?<=[-/:])(?<!conmon-)([0-9a-f]{64})(?=\.scope|/|$)")
# A static pod's uid is a hash. systemd cannot have dashes within a slice's name.
_POD = re.compile(r"(?<=[-/])pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b")
_UNIT = re.compile(r"(?<=/)([^/]+\.(?:service|scope|socket|mount|swap))(?=/|$)")


def container_id(cgroup: str) -> str:
    return _innermost(_CONTAINER, cgroup)


def owner_labels(cgroup: str) -> dict[str, str]:
    """Returns the labels by name. A value is empty if the path has no such part."""
    return {
        "systemd_unit": _innermost(_UNIT, cgroup),
        "container_id": container_id(cgroup),
        "pod_uid": _innermost(_POD, cgroup).replace("_", "-"),
    }


def _innermost(pattern: re.Pattern[str], cgroup: str) -> str:
    found: list[str] = pattern.findall(cgroup)
    return found[-1] if found else ""
