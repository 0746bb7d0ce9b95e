"""Pyroscope's push API, with one service's profile in each request.

The server makes series of the labels on samples, but `service_name` must be on the request.
Several profiles in one request would succeed separately under one status, so that a retry
would count some twice.
"""

import functools
import uuid
from collections.abc import Iterable, Iterator

from ebpfprof.export import exporter
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.log import ThrottledLog
from ebpfprof.profile.model import Function, Location, Sample
from ebpfprof.profile.schema import message_class
from ebpfprof.store.window import KINDS, ProfileWindow
from ebpfprof.text import valid_text

PyroscopeRequest = message_class("export", "pyroscope.Request")

_ROUTE = "/push.v1.PusherService/Push"
_HEADERS = {"Content-Type": "application/proto", "Connect-Protocol-Version": "1"}
# A profile above a tenant's burst gets 429 for ever, and one that cannot be parsed gets 500.
_ATTEMPTS = {**exporter.OUTAGES, 429: 20, 500: 8}

_MAX_LABELS = 30 - 3  # besides __name__, __delta__ and service_name
_MAX_NAME = 1024
_MAX_VALUE_BYTES = 2048
_MAX_FRAMES = 1000
_GAP = Location(Function("[frames left out]", ""), None, 0)


class PyroscopeExporter:
    def __init__(self, endpoint: Endpoint) -> None:
        self._route = endpoint.route(_ROUTE)
        self._log = ThrottledLog(endpoint.name)

    def pack(self, window: ProfileWindow) -> Iterator[bytes]:
        names = self._label_names(window)

        @functools.cache
        def fitted(labels: Iterable[tuple[str, str | int]]) -> tuple[tuple[str, str], ...]:
            return tuple((name, _value(str(value))) for name, value in labels if name in names)

        common = dict(fitted(tuple(window.labels.items())))
        common |= {"__name__": KINDS[window.kind].series_name, "__delta__": "false"}
        encode = functools.partial(exporter.as_pprof, window.profile)
        for service, group in exporter.grouped(window.profile.samples, exporter.service_of).items():
            samples = [Sample(_shortened(s.stack), s.values, fitted(s.labels)) for s in group]
            for profile in exporter.split_to_fit(samples, encode, exporter.unzipped_size):
                yield _request(common | {"service_name": _value(service)}, profile)

    def deliver(self, batch: bytes, client: HttpClient) -> None:
        # Only the server can tell whether a batch is too old: we know neither its limit nor its
        # clock.
        exporter.check_reply(client.post(self._route, batch, _HEADERS), _ATTEMPTS)

    def _label_names(self, window: ProfileWindow) -> set[str]:
        """Chooses the labels to send. Those of samples have priority over static ones."""
        label_sets = dict.fromkeys(sample.labels for sample in window.profile.samples)
        of_samples = sorted({name for labels in label_sets for name, _ in labels} - {"service"})
        wanted = list(dict.fromkeys(["host", *of_samples, *window.labels]))
        names = set([name for name in wanted if _is_allowed(name)][:_MAX_LABELS])
        if left_out := ", ".join(name[:40] for name in wanted if name not in names):
            text = f"leaving out labels that Pyroscope reserves or has no room for: {left_out}"
            self._log.warn_once("labels", left_out, text)
        return names


def _is_allowed(name: str) -> bool:
    return len(name) <= _MAX_NAME and name != "service_name" and not name.startswith("__")


def _value(text: str) -> str:
    return valid_text(text).encode()[:_MAX_VALUE_BYTES].decode(errors="ignore")


def _shortened(stack: list[Location]) -> list[Location]:
    """Drops frames from the middle. The server would drop the leaf, where the time was spent."""
    if len(stack) <= _MAX_FRAMES:
        return stack
    half = _MAX_FRAMES // 2
    return [*stack[:half], _GAP, *stack[1 - half :]]


def _request(labels: dict[str, str], profile: bytes) -> bytes:
    request = PyroscopeRequest()
    series = request.series.add()
    for name, value in sorted(labels.items()):
        series.labels.add(name=name, value=value)
    series.profiles.add(pprof=profile, uuid=str(uuid.uuid4()))
    return bytes(request.SerializeToString())
