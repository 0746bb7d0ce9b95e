"""Decides which samples the agent keeps, and gives them their labels, including pod names."""

import json
import logging
import os
import re
import threading
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, cast

from ebpfprof.agent.settings import AgentSettings, LabelRule, PodSources
from ebpfprof.fs import read_at_most
from ebpfprof.profile.model import Labels, Profile, Sample

# Rules can match these, but they are not kept: each value would be a series at every destination.
_ONLY_FOR_RULES = ("pid", "tid", "thread", "unwind")
# What controllers add to a pod's name: a template's hash or a run's number, and then five
# characters without vowels; or a StatefulSet's ordinal.
_GENERATED = re.compile(r"((-[b-df-hj-np-tv-z0-9]{6,10})?-[b-df-hj-np-tv-z24-9]{5}|-\d+)$")
# To fit a name in 63 characters, controllers cut it anywhere before those five, even in the hash.
_MAX_POD_NAME = 63
_GENERATED_AND_CUT = re.compile(r"(-[b-df-hj-np-tv-z0-9]{1,10})?[b-df-hj-np-tv-z24-9]{5}$")
_LISTING_TTL_S = 1
_API_TTL_S = 30
_TIMEOUT_S = 10
_MAX_REPLY_BYTES = 32 << 20
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_Names = dict[str, dict[str, str]]  # labels, by a pod's uid or a container's id

_log = logging.getLogger(__name__)


class PodNames:
    """Finds the names of pods and containers, in the kubelet's log folders or from an API server.

    It refreshes a source only for an unknown id, and never waits for the server.
    """

    def __init__(self, sources: PodSources) -> None:
        self._sources = sources
        self._on_node: _Names = {}
        self._previous: _Names = {}  # a pod that has just ended may still be in the window
        self._listing_due = 0.0
        self._from_api: _Names = {}
        self._needs_api = threading.Event()
        self._is_closed = threading.Event()
        if sources.api:
            self._needs_api.set()
            threading.Thread(target=self._poll_api, name="pods", daemon=True).start()

    def labels_of(self, uid: str, container_id: str) -> dict[str, str]:
        if not {uid, container_id} - {""} <= self._on_node.keys():
            self._list_again()
        labels: dict[str, str] = {}
        for names in (self._from_api, self._previous, self._on_node):
            labels |= names.get(uid, {}) | names.get(container_id, {})
        if "pod" not in labels:
            self._needs_api.set()
        return labels

    def close(self) -> None:
        """Stops asking the API server."""
        self._is_closed.set()
        self._needs_api.set()

    def _list_again(self) -> None:
        if time.monotonic() > self._listing_due:
            self._listing_due = time.monotonic() + _LISTING_TTL_S
            if (listed := _names_on_node(self._sources.logs)) != self._on_node:
                self._previous, self._on_node = self._on_node, listed

    def _poll_api(self) -> None:
        failure = ""
        while self._needs_api.wait() and not self._is_closed.is_set():
            self._needs_api.clear()
            try:
                self._from_api, failure = _names_from_api(self._sources), ""
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                if failure != (failure := str(error) or type(error).__name__):
                    _log.warning("Cannot get pod names from %s: %s", self._sources.api, failure)
            self._is_closed.wait(_API_TTL_S)


class Labeller:
    def __init__(self, settings: AgentSettings, pods: PodNames) -> None:
        self.window_labels = {k: v for k, v in settings.labels.items() if k != "service"}
        self._settings = settings
        self._pods = pods

    def apply(self, profile: Profile) -> Profile:
        known = {old: self.relabel(old) for old in {sample.labels for sample in profile.samples}}
        samples = [
            Sample(sample.stack, sample.values, labels)
            for sample in profile.samples
            if (labels := known[sample.labels]) is not None
        ]
        return profile._replace(samples=samples)

    def relabel(self, labels: Labels) -> Labels | None:
        """Returns a sample's final labels, or None if the rules drop the sample."""
        found = {name: str(value) for name, value in labels}
        if uid := found.get("pod_uid"):
            found |= self._pods.labels_of(uid, found.get("container_id", ""))
        found["service"] = _service_of(found, self._settings.fixed.pods.node)
        found |= self._settings.labels
        keep, drop = self._settings.keep, self._settings.drop
        if _any_matches(drop, found) or (keep and not _any_matches(keep, found)):
            return None
        return tuple(
            (name, value)
            for name, value in sorted(found.items())
            if value and name not in _ONLY_FOR_RULES and name not in self.window_labels
        )


def _any_matches(rules: list[LabelRule], labels: dict[str, str]) -> bool:
    return any(fnmatchcase(labels.get(label, ""), glob) for label, glob in rules)


def _service_of_pod(pod: str, uid: str, node: str) -> str:
    is_static = uid.isalnum()  # a static pod's uid is a hash, and its name ends in the node's
    if is_static:
        return pod.removesuffix(f"-{node.lower()}")
    is_cut = len(pod) == _MAX_POD_NAME and "-" not in pod[-6:]
    return (_GENERATED_AND_CUT if is_cut else _GENERATED).sub("", pod)


def _service_of(labels: dict[str, str], node: str) -> str:
    if pod := labels.get("pod"):
        return _service_of_pod(pod, labels.get("pod_uid", ""), node) or pod
    unit = labels.get("systemd_unit", "")
    # The unit of a container runtime or of a user does not identify what runs in it.
    if unit.endswith(".service") and "container_id" not in labels and not unit.startswith("user@"):
        return unit.removesuffix(".service")
    if executable := labels.get("executable"):
        return os.path.basename(executable)
    is_kernel = labels.get("unwind") == "kernel-only"
    return "kernel" if is_kernel else labels.get("comm") or "unknown"


def _names_on_node(logs: str) -> _Names:
    names: _Names = {}
    for namespace, pod, uid in _split_names_in(f"{logs}/pods"):
        names[uid] = {"namespace": namespace, "pod": pod}
    for pod, namespace, log in _split_names_in(f"{logs}/containers"):
        container, _, container_id = log.removesuffix(".log").rpartition("-")
        names[container_id] = {"pod": pod, "namespace": namespace, "container": container}
    return names


def _split_names_in(folder: str) -> list[list[str]]:
    """The kubelet joins three names with underscores, which no Kubernetes name contains."""
    with suppress(OSError):
        return [entry.split("_") for entry in os.listdir(folder) if entry.count("_") == 2]
    return []


def _names_from_api(sources: PodSources) -> _Names:
    names: _Names = {}
    for pod in _list_pods(sources)["items"] or ():
        metadata = pod["metadata"]
        # A static pod's cgroup has the uid that the kubelet gave it, not that of its mirror.
        uid = (metadata.get("annotations") or {}).get(
            "kubernetes.io/config.mirror", metadata["uid"]
        )
        names[str(uid)] = {"namespace": str(metadata["namespace"]), "pod": str(metadata["name"])}
    return names


def _list_pods(sources: PodSources) -> Any:
    import urllib3  # noqa: PLC0415 - most agents ask no server

    headers = {"Accept": _METADATA_ONLY}
    if sources.token_file:  # read each time, since the kubelet renews it
        with open(sources.token_file, encoding="utf-8-sig") as file:
            headers["Authorization"] = f"Bearer {''.join(file.read().split())}"
    fields = {"fieldSelector": f"spec.nodeName={sources.node}", "resourceVersion": "0"}
    try:
        with urllib3.PoolManager(ca_certs=sources.ca_file or None, retries=False) as pool:
            url, options = f"{sources.api}/api/v1/pods", {"timeout": _TIMEOUT_S}
            reply = pool.request(
                "GET", url, None, fields, headers, preload_content=False, **options
            )
            if reply.status != 200:
                raise ValueError(f"HTTP {reply.status}; the token must allow listing pods")
            return json.loads(read_at_most(cast(BinaryIO, reply), _MAX_REPLY_BYTES))
    except urllib3.exceptions.HTTPError as error:
        raise OSError(f"no answer ({type(error).__name__}); check --pod-api and its CA") from None
