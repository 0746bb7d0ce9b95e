"""Pyroscope's push API, with one service's profile in each request.

The server makes series of the labels on samples, but `service_name` must be on the request.
Several profiles in one request would succeed separately under one status, so that a retry
would count some twice.
"""

import functools
import uuid
from collections.abc import Iterable, Iterator

from ebpfprof.export import exporter
from ebpfprof.export import exporter as replies
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import Client, Exporter
from ebpfprof.export.log import ThrottledLog
from ebpfprof.export.schema import PyroscopeRequest
from ebpfprof.profile.model import Function, Location, Sample
from ebpfprof.store.window import ProfileWindow
from ebpfprof.text import valid_text

_ROUTE = "/push.v1.PusherService/Push"
_HEADERS = {"Content-Type": "application/proto", "Connect-Protocol-Version": "1"}
# A profile above a tenant's burst gets 429 for ever, and one that cannot be parsed gets 500.
_ATTEMPTS = {**replies.OUTAGES, 429: 20, 500: 8}

_MOST_LABELS = 30 - 3  # besides __name__, __delta__ and service_name
_LONGEST_NAME = 1024
_LONGEST_VALUE_BYTES = 2048
_MOST_FRAMES = 1000
_GAP = Location(Function("[frames left out]", ""), None, 0)


def dialect(endpoint: Endpoint) -> Exporter:
    return _Pyroscope(endpoint)


class _Pyroscope:
    def __init__(self, endpoint: Endpoint) -> None:
        self._route = endpoint.route(_ROUTE)
        self._notices = ThrottledLog(endpoint.name)

    def pack(self, window: ProfileWindow) -> Iterator[bytes]:
        names = self._label_names(window)

        @functools.cache
        def fitted(labels: Iterable[tuple[str, str | int]]) -> tuple[tuple[str, str], ...]:
            return tuple((name, _value(str(value))) for name, value in labels if name in names)

        common = dict(fitted(tuple(window.labels.items())))
        common |= {"__name__": exporter.PROFILE_NAMES[window.kind], "__delta__": "false"}
        encode = functools.partial(exporter.as_pprof, window.profile)
        for service, group in exporter.grouped(window.profile.samples, exporter.service_of).items():
            samples = [Sample(_shallow(s.stack), s.values, fitted(s.labels)) for s in group]
            for profile in exporter.within_limits(samples, encode, exporter.unzipped_size):
                yield _request(common | {"service_name": _value(service)}, profile)

    def deliver(self, parcel: bytes, client: Client) -> None:
        # Whether it is too old is left to the server, whose limit and clock we do not know.
        replies.check_reply(client.post(self._route, parcel, _HEADERS), _ATTEMPTS)

    def _label_names(self, window: ProfileWindow) -> set[str]:
        """Those that tell samples apart come before the static ones."""
        label_sets = dict.fromkeys(sample.labels for sample in window.profile.samples)
        of_samples = sorted({name for labels in label_sets for name, _ in labels} - {"service"})
        wanted = list(dict.fromkeys(["host", *of_samples, *window.labels]))
        names = set([name for name in wanted if _is_allowed(name)][:_MOST_LABELS])
        if left_out := ", ".join(name[:40] for name in wanted if name not in names):
            text = f"leaving out labels that Pyroscope reserves or has no room for: {left_out}"
            self._notices.trouble("labels", left_out, text)
        return names


def _is_allowed(name: str) -> bool:
    return len(name) <= _LONGEST_NAME and name != "service_name" and not name.startswith("__")


def _value(text: str) -> str:
    return valid_text(text).encode()[:_LONGEST_VALUE_BYTES].decode(errors="ignore")


def _shallow(stack: list[Location]) -> list[Location]:
    """The server would cut off the leaf, which is where the time went."""
    if len(stack) <= _MOST_FRAMES:
        return stack
    half = _MOST_FRAMES // 2
    return [*stack[:half], _GAP, *stack[1 - half :]]


def _request(labels: dict[str, str], profile: bytes) -> bytes:
    request = PyroscopeRequest()
    series = request.series.add()
    for name, value in sorted(labels.items()):
        series.labels.add(name=name, value=value)
    series.profiles.add(pprof=profile, uuid=str(uuid.uuid4()))
    return bytes(request.SerializeToString())
