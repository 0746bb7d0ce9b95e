"""Strict mocks of Pyroscope, Parca and an OTLP receiver, on loopback.

They have those servers' default limits and error replies, and share no code with our encoders.
"""

import base64
import gzip
import json
import re
import time
import uuid
from typing import NamedTuple

from opentelemetry.proto.collector.profiles.v1development import profiles_service_pb2 as otlp

from support.push_http import Answer, Server
from support.wire import Message, Pprof


class Row(NamedTuple):
    type: str  # as queries name it: name:sample type:unit:period type:unit
    labels: dict
    stack: tuple  # names, leaf first
    value: int
    time_ns: int


class RefusalError(Exception):
    pass


def need(condition, words, status=400):
    if not condition:
        raise RefusalError(status, words)


class Store(Server):
    def __init__(self, prefix="", **options):
        super().__init__(**options)
        self.prefix, self.rows, self.refusals = prefix, [], []

    def serve(self, request):
        try:
            need(request.path == self.prefix + self.route, "page not found", 404)
            need(request.headers["Content-Type"] == self.content_type, "unsupported type", 415)
            self.rows += list(self.rows_of(request))
        except RefusalError as refusal:
            self.refusals.append(refusal.args)
            return self.failure(*refusal.args)
        return self.success

    def total(self, sample_type, **labels):
        rows = [row for row in self.rows if row.type.split(":")[1] == sample_type]
        return sum(row.value for row in rows if labels.items() <= row.labels.items())


def _rows(name, labels, profile, sample):
    for sample_type, value in zip(profile.sample_types, sample.values, strict=True):
        full_type = f"{name}:{sample_type}:{profile.period_type}"
        yield Row(full_type, labels, sample.stack, value, profile.time_ns)


class Pyroscope(Store):
    kind, route, content_type = "pyroscope", "/push.v1.PusherService/Push", "application/proto"
    success = Answer(200, b"", {"Content-Type": content_type})

    @staticmethod
    def failure(status, words):
        code = {400: "invalid_argument", 429: "resource_exhausted"}.get(status, "unknown")
        body = json.dumps({"code": code, "message": words}).encode()
        return Answer(status, body, {"Content-Type": "application/json"})

    def rows_of(self, request):
        # The real one takes several, but a retry then counts some of them twice.
        (series,) = Message(request.body).messages(1)
        (raw,) = series.messages(2)
        uuid.UUID(raw.text(2))
        pairs = [(label.text(1), label.text(2)) for label in series.messages(1)]
        need(len(dict(pairs)) == len(pairs), "duplicate label name")
        data = gzip.decompress(raw.bytes(1))
        need(len(data) <= 4 << 20, "uncompressed profile payload size exceeds limit")
        need(len(data) <= 2 << 20, "push rate limit (4.0 MiB) exceeded", 429)
        profile = Pprof(data)
        age_s = time.time() - profile.time_ns / 1e9
        need(-600 < age_s < 3600, f"profile with labels '{pairs}' is outside of ingestion window")
        need(len(profile.samples) <= 16_000, "exceeds the samples count limit")
        need("-" not in "".join(profile.sample_types), "sample type contains -")
        for sample in profile.samples:
            need(len(sample.labels) <= 100, "exceeds the sample labels limit")
            # A sample's own service_name would lose to the default.
            labels = sample.labels | {"service_name": "unknown_service"} | dict(pairs)
            need(len(labels) <= 30, f"has {len(labels)} label names; limit 30")
            need(all(len(name) <= 1024 for name in labels), "label name too long")
            need(all(len(v.encode()) <= 2048 for v in labels.values()), "label value too long")
            need(name := labels.pop("__name__", ""), "invalid metric name")
            yield from _rows(name, labels, profile, sample._replace(stack=sample.stack[-1000:]))


class Parca(Store):
    kind, route, content_type = "parca", "/api/profiles/writeraw", "application/json"
    success = Answer(200, b"{}", {"Content-Type": content_type})

    @staticmethod
    def failure(status, words):
        body = json.dumps({"code": {400: 3, 429: 8}.get(status, 2), "message": words}).encode()
        return Answer(status, body, {"Content-Type": "application/json"})

    def rows_of(self, request):
        need(len(request.body) <= 64 << 20, "received message larger than max", 429)
        for series in json.loads(request.body)["series"]:
            pairs = series["labels"]["labels"]
            labels = {pair["name"]: pair["value"] for pair in pairs}
            need(len(labels) == len(pairs), "duplicate label name")
            need(not re.search("[\ud800-\udfff]", "".join(labels.values())), "invalid escape code")
            need(name := labels.pop("__name__", ""), "missing __name__ label")
            for raw in series["samples"]:
                profile = Pprof(gzip.decompress(base64.b64decode(raw["rawProfile"], validate=True)))
                need(profile.has_sequential_ids, "invalid profile: id is not sequential")
                for sample in profile.samples:
                    for row in _rows(name, labels, profile, sample):
                        need(
                            re.fullmatch(r"[a-zA-Z_][\w:]*", row.type), "invalid profile type", 500
                        )
                        yield row._replace(type=row.type + ":delta" * bool(profile.duration_ns))


class Otlp(Store):
    """Checks the specification, then reads the profiles as Pyroscope does."""

    kind, route, content_type = "otlp", "/v1development/profiles", "application/x-protobuf"
    success = Answer(200, b"", {"Content-Type": content_type})

    @classmethod
    def failure(cls, status, words):
        field = bytes([2 << 3 | 2, len(words)]) + words.encode()
        return Answer(status, b"\x08\x03" + field, {"Content-Type": cls.content_type})

    @classmethod
    def partial_success(cls, rejected, words):
        partial = {"rejected_profiles": rejected, "error_message": words}
        response = otlp.ExportProfilesServiceResponse(partial_success=partial)
        return cls.success._replace(body=response.SerializeToString())

    def rows_of(self, request):
        is_zipped = request.headers["Content-Encoding"] == "gzip"
        body = gzip.decompress(request.body) if is_zipped else request.body
        need(len(body) <= 4 << 20, "too large", 413)
        message = otlp.ExportProfilesServiceRequest.FromString(body)
        size = message.ByteSize()
        message.DiscardUnknownFields()
        need(message.ByteSize() == size, "unknown fields")
        tables = self.dictionary = message.dictionary
        need(tables.string_table[0] == "", "string 0 is not empty")
        link = tables.link_table[0]
        need((link.trace_id, link.span_id) == (bytes(16), bytes(8)), "link 0 is not zero")
        for name in ("mapping", "location", "function", "attribute", "stack"):
            need(not getattr(tables, f"{name}_table")[0].ByteSize(), f"{name} 0 is not zero")
        for resource in message.resource_profiles:
            labels = {pair.key: pair.value.string_value for pair in resource.resource.attributes}
            for scope in resource.scope_profiles:
                for profile in scope.profiles:
                    yield from self._rows_of_profile(profile, labels, tables)

    def _rows_of_profile(self, profile, common, tables):
        need(len(profile.profile_id) == 16 and any(profile.profile_id), "bad profile id")
        need(len(profile.samples) <= 16_000, "exceeds the samples count limit")
        identities = {(s.stack_index, frozenset(s.attribute_indices)) for s in profile.samples}
        need(len(identities) == len(profile.samples), "samples are not combined")
        strings = list(tables.string_table)
        types = (profile.sample_type, profile.period_type)
        known = ":".join(f"{strings[t.type_strindex]}:{strings[t.unit_strindex]}" for t in types)
        full_type, scale = {
            "samples:count:cpu:nanoseconds": (
                "process_cpu:cpu:nanoseconds:cpu:nanoseconds",
                profile.period,
            ),
            "off_cpu:nanoseconds::": ("off_cpu:off_cpu:nanoseconds::", 1),
        }[known]
        for sample in profile.samples:
            attributes = [tables.attribute_table[index] for index in sample.attribute_indices]
            own = {strings[a.key_strindex]: a.value.string_value for a in attributes}
            need(len(own) == len(attributes), "duplicate attribute")
            stack = tuple(
                strings[tables.function_table[line.function_index].name_strindex]
                for index in tables.stack_table[sample.stack_index].location_indices
                for line in tables.location_table[index].lines
            )
            (value,) = sample.values
            yield Row(full_type, common | own, stack, value * scale, profile.time_unix_nano)
