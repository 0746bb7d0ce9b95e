"""Which samples an agent keeps, and under which labels."""

import os
import re
from fnmatch import fnmatchcase

from ebpfprof.agent.pods import Pods
from ebpfprof.agent.settings import Rule, Settings
from ebpfprof.profile.model import Labels

# Each process and thread would be a series of its own at every destination.
_ONLY_FOR_RULES = ("pid", "tid", "thread", "unwind")
# What controllers add to a pod's name: a template's hash or a run's number, and then five
# characters without vowels; or a StatefulSet's ordinal.
_GENERATED = re.compile(r"((-[b-df-hj-np-tv-z0-9]{6,10})?-[b-df-hj-np-tv-z24-9]{5}|-\d+)$")
# To keep a name within 63 characters, they cut it anywhere before those five, even in the hash.
_LONGEST_POD_NAME = 63
_GENERATED_AND_CUT = re.compile(r"(-[b-df-hj-np-tv-z0-9]{1,10})?[b-df-hj-np-tv-z24-9]{5}$")


class Labeller:
    def __init__(self, settings: Settings, pods: Pods) -> None:
        self.window_labels = {k: v for k, v in settings.labels.items() if k != "service"}
        self._settings = settings
        self._pods = pods

    def relabel(self, labels: Labels) -> Labels | None:
        """None if the rules drop it."""
        found = {name: str(value) for name, value in labels}
        if uid := found.get("pod_uid"):
            found |= self._pods.labels_of(uid, found.get("container_id", ""))
        found |= {
            "service": _service_of(found, self._settings.fixed.pods.node),
            **self._settings.labels,
        }
        keep, drop = self._settings.keep, self._settings.drop
        if _any_holds(drop, found) or (keep and not _any_holds(keep, found)):
            return None
        return tuple(
            (name, value)
            for name, value in sorted(found.items())
            if value and name not in _ONLY_FOR_RULES and name not in self.window_labels
        )


def _any_holds(rules: list[Rule], labels: dict[str, str]) -> bool:
    return any(fnmatchcase(labels.get(label, ""), glob) for label, glob in rules)


def _service_of_pod(pod: str, uid: str, node: str) -> str:
    is_static = uid.isalnum()  # its uid is a hash, and the kubelet adds the node's name to its own
    if is_static:
        return pod.removesuffix(f"-{node.lower()}")
    is_cut = len(pod) == _LONGEST_POD_NAME and "-" not in pod[-6:]
    return (_GENERATED_AND_CUT if is_cut else _GENERATED).sub("", pod)


def _service_of(labels: dict[str, str], node: str) -> str:
    if pod := labels.get("pod"):
        return _service_of_pod(pod, labels.get("pod_uid", ""), node) or pod
    unit = labels.get("systemd_unit", "")
    # A runtime's or a user's own unit says nothing of what runs below it.
    if unit.endswith(".service") and "container_id" not in labels and not unit.startswith("user@"):
        return unit.removesuffix(".service")
    if executable := labels.get("executable"):
        return os.path.basename(executable)
    is_kernel = labels.get("unwind") == "kernel-only"
    return "kernel" if is_kernel else labels.get("comm") or "unknown"
