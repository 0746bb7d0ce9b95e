"""OpenTelemetry's profiles over HTTP. Experimental, as the protocol is still in alpha."""

import functools
import gzip
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from ebpfprof import __version__
from ebpfprof.export import parts, replies
from ebpfprof.export.dialect import Client, Dialect, RejectedError
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.otlp_dictionary import Dictionary
from ebpfprof.export.schema import OtlpRequest, OtlpResponse, OtlpStatus
from ebpfprof.profile.model import Sample
from ebpfprof.store.window import ProfileWindow
from ebpfprof.text import valid_text

_ROUTE = "/v1development/profiles"
_PROTOBUF = "application/x-protobuf"
_HEADERS = {"Content-Type": _PROTOBUF, "Content-Encoding": "gzip"}
_ATTEMPTS = dict.fromkeys((429, 502, 503, 504))  # the protocol forbids retrying any other


def dialect(endpoint: Endpoint) -> Dialect:
    return _Otlp(endpoint)


class _Otlp:
    def __init__(self, endpoint: Endpoint) -> None:
        self._route = endpoint.route(_ROUTE)

    def pack(self, window: ProfileWindow) -> Iterator[bytes]:
        encode = functools.partial(_request, window)
        for request in parts.within_limits(window.profile.samples, encode, len):
            yield gzip.compress(request, compresslevel=1, mtime=0)

    def deliver(self, parcel: bytes, client: Client) -> None:
        reply = client.post(self._route, parcel, _HEADERS)
        is_protobuf = reply.headers.get("Content-Type", "").startswith(_PROTOBUF)
        body = reply.body if is_protobuf else b""
        replies.judge(reply, _ATTEMPTS, _parsed(OtlpStatus, body).message)
        partial = _parsed(OtlpResponse, body).partial_success
        if partial.rejected_profiles:
            count = partial.rejected_profiles
            raise RejectedError(f"taken in part: {count} profiles refused: {partial.error_message}")


def _parsed(message_class: Any, body: bytes) -> Any:
    try:
        return message_class.FromString(body)
    except DecodeError:
        return message_class()


def _request(window: ProfileWindow, samples: list[Sample]) -> bytes:
    request = OtlpRequest()
    dictionary = Dictionary(request.dictionary)
    common = {"host.name" if name == "host" else name: v for name, v in window.labels.items()}
    for service, group in parts.grouped(samples, parts.service_of).items():
        of_service = request.resource_profiles.add()
        for name, value in (common | {"service.name": service}).items():
            of_service.resource.attributes.add(key=name).value.text = valid_text(value)
        ours = of_service.scope_profiles.add(scope={"name": "ebpfprof", "version": __version__})
        _fill(ours.profiles.add(), window, group, dictionary)
    dictionary.close()
    return bytes(request.SerializeToString())


def _fill(
    message: Any, window: ProfileWindow, samples: list[Sample], dictionary: Dictionary
) -> None:
    """The types are those of OpenTelemetry's own profiler, by which servers know them."""
    profile = window.profile
    message.id = os.urandom(16)
    message.time_unix_nano, message.duration_nano = profile.time_ns, profile.duration_ns
    if window.kind == "cpu":
        dictionary.set_type(message.sample_type, "samples", "count")
        dictionary.set_type(message.period_type, "cpu", "nanoseconds")
        unit_ns = message.period = profile.period or 1
    else:
        dictionary.set_type(message.sample_type, "off_cpu", "nanoseconds")
        unit_ns = 1
    values: Counter[tuple[int, tuple[int, ...]]] = Counter()
    # Where the rate has changed, weights are not whole periods. Carrying keeps the total right.
    carried_ns = unit_ns // 2
    for sample in samples:
        units, carried_ns = divmod(carried_ns + sample.values[profile.default_type], unit_ns)
        if units:
            values[dictionary.stack(sample.stack), dictionary.attributes(sample.labels)] += units
    for (stack, attributes), value in values.items():
        message.samples.add(stack=stack, attributes=attributes, values=(value,))
