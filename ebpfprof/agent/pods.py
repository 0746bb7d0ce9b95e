"""The names of pods and containers: from the kubelet's log folders, or from an API server."""

import json
import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO, cast

from ebpfprof.agent.settings import PodSources
from ebpfprof.fs import read_at_most

_LISTING_LASTS_S = 1
_ANSWER_LASTS_S = 30
_TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 32 << 20
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"

_log = logging.getLogger(__name__)

_Names = dict[str, dict[str, str]]  # labels, by a pod's uid or a container's id


class Pods:
    """Asked only about ids that it does not know, and never makes the asker wait for a server."""

    def __init__(self, sources: PodSources) -> None:
        self._sources = sources
        self._on_node: _Names = {}
        self._before: _Names = {}  # a pod that has just gone may still be in the window
        self._listing_due = 0.0
        self._from_api: _Names = {}
        self._is_wanted = threading.Event()
        if sources.api:
            self._is_wanted.set()
            threading.Thread(target=self._keep_asking, name="pods", daemon=True).start()

    def labels_of(self, uid: str, container_id: str) -> dict[str, str]:
        if not {uid, container_id} - {""} <= self._on_node.keys():
            self._list_again()
        known = [self._from_api, self._before, self._on_node]
        labels = {
            k: v
            for names in known
            for i in (uid, container_id)
            for k, v in names.get(i, {}).items()
        }
        if "pod" not in labels:
            self._is_wanted.set()
        return labels

    def _list_again(self) -> None:
        if time.monotonic() > self._listing_due:
            self._listing_due = time.monotonic() + _LISTING_LASTS_S
            if (listed := _on_node(self._sources.logs)) != self._on_node:
                self._before, self._on_node = self._on_node, listed

    def _keep_asking(self) -> None:
        failure = ""
        while self._is_wanted.wait():
            self._is_wanted.clear()
            try:
                self._from_api, failure = _from_api(self._sources), ""
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                if failure != (failure := str(error) or type(error).__name__):
                    _log.warning("Cannot get pod names from %s: %s", self._sources.api, failure)
            time.sleep(_ANSWER_LASTS_S)


def _on_node(logs: str) -> _Names:
    """No name in Kubernetes has an underscore."""
    names: _Names = {}
    with suppress(OSError):
        for parts in (entry.split("_") for entry in os.listdir(f"{logs}/pods")):
            if len(parts) == 3:
                names[parts[2]] = {"namespace": parts[0], "pod": parts[1]}
    with suppress(OSError):
        for parts in (entry.split("_") for entry in os.listdir(f"{logs}/containers")):
            if len(parts) == 3:
                container, _, identity = parts[2].removesuffix(".log").rpartition("-")
                names[identity] = {"pod": parts[0], "namespace": parts[1], "container": container}
    return names


def _from_api(sources: PodSources) -> _Names:
    names: _Names = {}
    for pod in _list_pods(sources)["items"] or ():
        about = pod["metadata"]
        # A static pod's cgroup has the uid that the kubelet gave it, not that of its mirror.
        uid = (about.get("annotations") or {}).get("kubernetes.io/config.mirror", about["uid"])
        names[str(uid)] = {"namespace": str(about["namespace"]), "pod": str(about["name"])}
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
                raise ValueError(f"it answers {reply.status}; the token must allow listing pods")
            return json.loads(read_at_most(cast(BinaryIO, reply), _MAX_ANSWER_BYTES))
    except urllib3.exceptions.HTTPError as error:
        raise OSError(f"no answer ({type(error).__name__}); check --pod-api and its CA") from None
