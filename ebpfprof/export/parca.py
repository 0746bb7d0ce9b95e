"""Parca's WriteRaw, in the JSON form that its HTTP gateway takes.

Parca drops the labels on samples, so each set of labels is a series with a profile of its own.
A request is stored whole or not at all, and so may hold many.
"""

import base64
import functools
import json
from collections.abc import Iterator

from ebpfprof.export import exporter
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.profile.model import Labels, Sample
from ebpfprof.store.window import KINDS, ProfileWindow
from ebpfprof.text import valid_text

_ROUTE = "/api/profiles/writeraw"
_HEADERS = {"Content-Type": "application/json"}
# Parca answers 500 both to an unsupported profile type and to a storage failure.
_ATTEMPTS = {**exporter.OUTAGES, 429: 20, 500: 5}
# A body that takes over 5 s to arrive gets 400.
_ATTEMPTS_IF_SLOW = {**_ATTEMPTS, 400: 5}


class ParcaExporter:
    def __init__(self, endpoint: Endpoint) -> None:
        self._route = endpoint.route(_ROUTE)

    def pack(self, window: ProfileWindow) -> Iterator[bytes]:
        return exporter.split_to_fit(
            window.profile.samples, functools.partial(_request, window), len
        )

    def deliver(self, batch: bytes, client: HttpClient) -> None:
        reply = client.post(self._route, batch, _HEADERS)
        exporter.check_reply(
            reply, _ATTEMPTS_IF_SLOW if b"i/o timeout" in reply.body else _ATTEMPTS
        )


def _request(window: ProfileWindow, samples: list[Sample]) -> bytes:
    groups = exporter.grouped(samples, lambda sample: sample.labels)
    series = [_series(window, labels, group) for labels, group in groups.items()]
    return json.dumps({"series": series, "normalized": True}, separators=(",", ":")).encode()


def _series(window: ProfileWindow, own_labels: Labels, samples: list[Sample]) -> object:
    labels = {**window.labels, **dict(own_labels), "__name__": KINDS[window.kind].series_name}
    pairs = [{"name": name, "value": valid_text(str(labels[name]))} for name in sorted(labels)]
    profile = exporter.as_pprof(window.profile, [Sample(s.stack, s.values, ()) for s in samples])
    return {
        "labels": {"labels": pairs},
        "samples": [{"rawProfile": base64.b64encode(profile).decode()}],
    }
