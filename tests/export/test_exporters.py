from contextlib import closing

import pytest

from ebpfprof.export import otlp, parca, pyroscope
from ebpfprof.export.client import HttpClient
from ebpfprof.export.exporter import RejectedError, RetryError
from ebpfprof.profile.model import Function, Line, Location

from support.push_http import Answer
from support.push_servers import Otlp, Parca, Pyroscope
from support.push_windows import PERIOD_NS, PROGRAM, named, sample, window

EXPORTERS = {
    Pyroscope: pyroscope.PyroscopeExporter,
    Parca: parca.ParcaExporter,
    Otlp: otlp.OtlpExporter,
}


@pytest.fixture(params=EXPORTERS)
def server(request):
    with request.param(prefix="/behind/proxy") as server:
        yield server


def only(*kinds):
    return pytest.mark.parametrize("server", kinds, indirect=True)


def send(server, window):
    endpoint = server.endpoint(server.prefix)
    exporter = EXPORTERS[type(server)](endpoint)
    with closing(HttpClient(endpoint)) as client:
        for batch in exporter.pack(window):
            exporter.deliver(batch, client)
    return [row for row in server.rows if ":samples:" not in row.type]


def failure(server, answer, kind=RetryError):
    server.script.append(answer)
    with pytest.raises(kind) as raised:
        send(server, named("a"))
    return raised.value


def test_stacks_weights_and_labels_arrive(server):
    inlined = (Line(Function("inner", ""), 1), Line(Function("middle", ""), 2))
    outer = Location(Function("outer", "_Z5outer"), PROGRAM, 0x1234, 3, inlined)
    unmapped = Location(Function("[incomplete]", ""), None, 0)
    sent = window(
        sample(outer, "main", count=3, pod="p1"),
        sample("query", unmapped, count=2, service="db", pod="p2"),
        sample("accept", "main", pod="p3"),
        region="eu",
    )
    service, host, extra = {
        Pyroscope: ("service_name", "host", {"__delta__": "false"}),
        Parca: ("service", "host", {}),
        Otlp: ("service.name", "host.name", {}),
    }[type(server)]
    common = {host: "node1", "region": "eu", **extra}
    rows = send(server, sent)
    assert {row.stack: (row.value / PERIOD_NS, row.labels) for row in rows} == {
        ("inner", "middle", "outer", "main"): (3, common | {service: "web", "pod": "p1"}),
        ("query", "[incomplete]"): (2, common | {service: "db", "pod": "p2"}),
        ("accept", "main"): (1, common | {service: "web", "pod": "p3"}),
    }
    cpu_type = "process_cpu:cpu:nanoseconds:cpu:nanoseconds" + ":delta" * (server.kind == "parca")
    assert [(row.type, row.time_ns) for row in rows] == [(cpu_type, sent.profile.time_ns)] * 3


def test_off_cpu_time_has_a_name_of_its_own(server):
    (row,) = send(server, window(sample("read", count=7), kind="offcpu"))
    assert row.type.startswith("off_cpu:off_cpu:nanoseconds:")
    assert row.value == 7 * PERIOD_NS


def test_an_empty_window_sends_nothing(server):
    send(server, window())
    assert not server.requests


def test_stray_bytes_become_text(server):
    (row,) = send(
        server, window(sample("f\udcff", service="s\udcfe", pod="é\udcfd"), zone="\udcfc")
    )
    assert row.stack == ("f\\xff",)
    assert {"s\\xfe", "é\\xfd", "\\xfc"} <= set(row.labels.values())


def test_many_samples_are_split(server):
    samples = [sample(f"f{n % 127}", f"g{n // 127}") for n in range(16_001)]
    assert len(send(server, window(*samples, kind="offcpu"))) == 16_001
    assert len(server.requests) == 2


@only(Pyroscope, Otlp)
def test_many_bytes_are_split(server):
    samples = [sample(f"{n}".ljust(60_000, "x")) for n in range(80)]
    assert len(send(server, window(*samples))) == 80
    assert server.total("cpu") == 80 * PERIOD_NS


@only(Pyroscope)
@pytest.mark.parametrize("depth", [1000, 1001, 3000])
def test_a_deep_stack_keeps_both_ends(server, depth):
    (row,) = send(server, window(sample("leaf", *["again"] * (depth - 2), "main")))
    assert (row.stack[0], row.stack[-1], len(row.stack)) == ("leaf", "main", 1000)
    assert ("[frames left out]" in row.stack) == (depth > 1000)


@only(Pyroscope)
def test_labels_are_fitted_to_the_limits(server, caplog):
    static = {"service_name": "x", "__name__": "x", "n" * 1025: "x"}
    static |= {f"static{n}": "x" for n in range(26)}
    (row,) = send(server, window(sample("f", service="é" * 2000, pod="x" + "é" * 2000), **static))
    assert row.type.startswith("process_cpu:")
    assert (row.labels["service_name"], row.labels["pod"]) == ("é" * 1024, "x" + "é" * 1023)
    assert {"host", "static24"} <= set(row.labels)
    (line,) = caplog.messages
    assert line.endswith(f"service_name, __name__, {'n' * 40}, static25")


@only(Pyroscope)
@pytest.mark.parametrize("age_s", [4000, -4000])
def test_a_window_outside_the_servers_hour_is_refused_for_good(server, age_s):
    with pytest.raises(RejectedError, match="outside of ingestion window"):
        send(server, window(sample("f"), age_s=age_s))


@only(Otlp)
def test_weights_that_are_not_whole_periods_keep_their_total(server):
    samples = [sample(f"f{n % 20}") for n in range(30)]
    for each in samples:
        each.values = (1, PERIOD_NS * 4 // 3)
    send(server, window(*samples))
    assert server.total("cpu") == 40 * PERIOD_NS


@only(Otlp)
def test_otlp_has_the_mapping_and_the_source(server):
    send(server, window(sample("f")))
    tables, strings = server.dictionary, server.dictionary.string_table
    (_, mapping), (_, location) = tables.mapping_table, tables.location_table
    assert (mapping.memory_start, mapping.memory_limit) == (PROGRAM.start, PROGRAM.end)
    assert strings[mapping.filename_strindex] == PROGRAM.path
    (build_id,) = (tables.attribute_table[index] for index in mapping.attribute_indices)
    assert strings[build_id.key_strindex] == "process.executable.build_id.gnu"
    assert build_id.value.string_value == PROGRAM.build_id
    assert (location.mapping_index, location.address, location.lines[0].line) == (1, 0x1001, 7)
    assert strings[tables.function_table[1].filename_strindex] == "program.c"


@only(Otlp)
def test_a_partial_success_is_never_sent_again(server):
    error = failure(server, server.partial_success(2, "over quota"), RejectedError)
    assert str(error) == "taken in part: 2 profiles refused: over quota"
    server.script.append(server.partial_success(0, "only a warning"))
    send(server, named("a"))


def test_what_each_status_means(server):
    forever, refused = None, 0
    expected = dict.fromkeys([301, 401, 403, 404, 405, 502, 503, 504], forever)
    expected |= dict.fromkeys([400, 413, 422], refused)
    expected |= {
        Pyroscope: {408: forever, 429: 20, 500: 8},
        Parca: {408: forever, 429: 20, 500: 5},
        Otlp: {408: refused, 429: forever, 500: refused},
    }[type(server)]
    for status, attempts in expected.items():
        kind = RejectedError if attempts == refused else RetryError
        error = failure(server, server.failure(status, "the reason"), kind)
        assert getattr(error, "max_attempts", refused) == attempts
        assert str(error).isprintable()
        assert "the reason" in str(error)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Answer(200, b"<html>", {"Content-Type": "text/html; charset=utf-8"}), "a web page"),
        (Answer(400, b"Client sent an HTTP request to an HTTPS server.\n"), "expects https"),
    ],
)
def test_the_wrong_kind_of_server_loses_nothing(server, answer, words):
    error = failure(server, answer)
    assert words in str(error)
    assert error.max_attempts is None


@only(Parca)
def test_parcas_read_timeout_is_retried(server):
    assert failure(server, server.failure(400, "read tcp: i/o timeout")).max_attempts == 5


@only(Otlp)
def test_retry_after_uses_the_servers_clock(server):
    senseless = ["-1", "²", f"Mon, {'9' * 400} Jan 2001 00:02:00 GMT"]
    waits = {"7": 7, "Mon, 01 Jan 2001 00:02:00 GMT": 120} | dict.fromkeys(senseless, 0)
    for text, after_s in waits.items():
        headers = {"Retry-After": text, "Date": "Mon, 01 Jan 2001 00:00:00 GMT"}
        assert failure(server, Answer(429, b"", headers)).after_s == after_s
