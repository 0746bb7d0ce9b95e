"""OpenTelemetry's profiles over HTTP. Experimental, as the protocol is still in alpha."""

import functools
import gzip
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from ebpfprof import __version__
from ebpfprof.export import exporter
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import RejectedError
from ebpfprof.profile.model import Function, Labels, Location, Mapping, Sample
from ebpfprof.profile.schema import message_class
from ebpfprof.store.window import ProfileWindow
from ebpfprof.text import valid_text

OtlpRequest = message_class("export", "otlp.Request")
OtlpResponse = message_class("export", "otlp.Response")
OtlpStatus = message_class("export", "otlp.Status")
_ROUTE = "/v1development/profiles"
_PROTOBUF = "application/x-protobuf"
_HEADERS = {"Content-Type": _PROTOBUF, "Content-Encoding": "gzip"}
_ATTEMPTS = dict.fromkeys((429, 502, 503, 504))  # the protocol forbids retrying any other
_BUILD_ID = "process.executable.build_id.gnu"
_Key = TypeVar("_Key", bound=Hashable)


class _Table(dict[_Key, int], Generic[_Key]):
    """Maps an item to its index, and calls `add` to append the entry of a new item."""

    def __init__(self, entries: Any, add: Callable[[_Key], object]) -> None:
        self._entries = entries
        self._add = add

    def __missing__(self, key: _Key) -> int:
        index = self[key] = len(self._entries)
        self._add(key)
        return index


class OtlpDictionary:
    """The tables that all profiles of a request refer to. Entry 0 of each means none."""

    def __init__(self, message: Any) -> None:
        self._message = message
        for name in ("mappings", "locations", "functions", "attributes", "stacks"):
            getattr(message, name).add()
        message.links.add(trace_id=bytes(16), span_id=bytes(8))
        message.strings.append("")
        self._strings = _Table[str](
            message.strings, lambda s: message.strings.append(valid_text(s))
        )
        self._attributes = _Table(message.attributes, self._add_attribute)
        self._mappings = _Table(message.mappings, self._add_mapping)
        self._functions = _Table(message.functions, self._add_function)
        self._locations = _Table(message.locations, self._add_location)
        self._stacks = _Table[tuple[int, ...]](
            message.stacks, lambda stack: message.stacks.add(locations=stack)
        )
        self._strings[""] = self._stacks[()] = 0

    def set_type(self, value_type: Any, name: str, unit: str) -> None:
        value_type.type, value_type.unit = self._strings[name], self._strings[unit]

    def stack(self, stack: list[Location]) -> int:
        return self._stacks[tuple(map(self._locations.__getitem__, stack))]

    def attributes(self, labels: Labels) -> tuple[int, ...]:
        """Leaves out the service, which is an attribute of the resource."""
        return tuple(self._attributes[label] for label in labels if label[0] != "service")

    def close(self) -> None:
        """Breaks the reference cycles, which would keep the window until the next collection."""
        vars(self).clear()

    def _add_attribute(self, label: tuple[str, str | int]) -> None:
        attribute = self._message.attributes.add(key=self._strings[label[0]])
        attribute.value.text = valid_text(str(label[1]))

    def _add_mapping(self, mapping: Mapping) -> None:
        self._message.mappings.add(
            memory_start=mapping.start,
            memory_limit=mapping.end,
            file_offset=mapping.file_offset,
            filename=self._strings[mapping.path],
            attributes=[self._attributes[_BUILD_ID, mapping.build_id]] if mapping.build_id else [],
        )

    def _add_function(self, function: Function) -> None:
        self._message.functions.add(
            name=self._strings[function.name],
            system_name=self._strings[function.system_name],
            filename=self._strings[function.file],
            start_line=function.start_line,
        )

    def _add_location(self, location: Location) -> None:
        mapping = self._mappings[location.mapping] if location.mapping else 0
        add_line = self._message.locations.add(mapping=mapping, address=location.address).lines.add
        for line in location.inlined:
            add_line(function=self._functions[line.function], line=line.number)
        add_line(function=self._functions[location.function], line=location.line)


class OtlpExporter:
    def __init__(self, endpoint: Endpoint) -> None:
        self._route = endpoint.route(_ROUTE)

    def pack(self, window: ProfileWindow) -> Iterator[bytes]:
        encode = functools.partial(_request, window)
        for request in exporter.split_to_fit(window.profile.samples, encode, len):
            yield gzip.compress(request, compresslevel=1, mtime=0)

    def deliver(self, batch: bytes, client: HttpClient) -> None:
        reply = client.post(self._route, batch, _HEADERS)
        is_protobuf = reply.headers.get("Content-Type", "").startswith(_PROTOBUF)
        body = reply.body if is_protobuf else b""
        exporter.check_reply(reply, _ATTEMPTS, _parsed(OtlpStatus, body).message)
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
    dictionary = OtlpDictionary(request.dictionary)
    common = {"host.name" if name == "host" else name: v for name, v in window.labels.items()}
    for service, group in exporter.grouped(samples, exporter.service_of).items():
        resource = request.resource_profiles.add()
        for name, value in (common | {"service.name": service}).items():
            resource.resource.attributes.add(key=name).value.text = valid_text(value)
        scope = resource.scope_profiles.add(scope={"name": "ebpfprof", "version": __version__})
        _fill(scope.profiles.add(), window, group, dictionary)
    dictionary.close()
    return bytes(request.SerializeToString())


def _fill(
    message: Any, window: ProfileWindow, samples: list[Sample], dictionary: OtlpDictionary
) -> None:
    """Uses the sample types of OpenTelemetry's own profiler, which servers recognize."""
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
    # After a change of rate, weights are not whole periods. Carrying the rest keeps the total
    # right.
    carried_ns = unit_ns // 2
    for sample in samples:
        units, carried_ns = divmod(carried_ns + sample.values[profile.default_type], unit_ns)
        if units:
            values[dictionary.stack(sample.stack), dictionary.attributes(sample.labels)] += units
    for (stack, attributes), value in values.items():
        message.samples.add(stack=stack, attributes=attributes, values=(value,))
