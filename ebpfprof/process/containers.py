"""What a cgroup's path says of the service, the container and the pod that own it."""

import re

# Docker, containerd, CRI-O and podman, under both their cgroupfs and their systemd drivers.
# conmon's cgroup bears the id of the container that it watches from outside.
_CONTAINER = re.compile(r"(?<=[-/:])(?<!conmon-)([0-9a-f]{64})(?=\.scope|/|$)")
# A static pod's uid is a hash. systemd cannot have dashes within a slice's name.
_POD = re.compile(r"(?<=[-/])pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b")
_UNIT = re.compile(r"(?<=/)([^/]+\.(?:service|scope|socket|mount|swap))(?=/|$)")


def container_id(cgroup: str) -> str:
    return _innermost(_CONTAINER, cgroup)


def owner_labels(cgroup: str) -> dict[str, str]:
    """By their labels' names. Those that there are none of are empty."""
    return {
        "systemd_unit": _innermost(_UNIT, cgroup),
        "container_id": container_id(cgroup),
        "pod_uid": _innermost(_POD, cgroup).replace("_", "-"),
    }


def _innermost(pattern: re.Pattern[str], cgroup: str) -> str:
    found: list[str] = pattern.findall(cgroup)
    return found[-1] if found else ""

owners = owner_labels  # FORWARD  # noqa  # fmt: skip
