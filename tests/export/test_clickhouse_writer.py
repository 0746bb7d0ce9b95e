"""What needs no server: URLs, batches, and which refusals deserve another try."""

import pytest

from ebpfprof.export.clickhouse import encoding
from ebpfprof.export.clickhouse.reader import SqlCondition
from ebpfprof.export.clickhouse.schema import database_of
from ebpfprof.export.clickhouse.writer import ClickHouseExporter
from ebpfprof.export.endpoint import parse
from ebpfprof.export.exporter import RejectedError, Reply, RetryError
from ebpfprof.profile.model import Function, Line, Location, Mapping
from ebpfprof.report.labels import Matcher

from support.fleet_store import EVER, sample, window

ENDPOINT = parse("clickhouse://127.0.0.1")


class Refusing:
    def __init__(self, status, body):
        self.reply = Reply(status, {}, body)

    def post(self, *arguments):
        return self.reply


@pytest.mark.parametrize(
    ("tail", "complaint"),
    [
        ("/a`b", "cannot name a database"),
        ("/a/b", "cannot name a database"),
        ("/db?cluster=a'b", "cannot name a cluster"),
        ("/db?cluster=a%0A", "cannot name a cluster"),
        ("/db?cluster=", "cannot name a cluster"),
        ("/db?clutser=a", "has no 'clutser'"),
        ("/db?shards=a,b", "add cluster=NAME"),
        ("/db?cluster=a&shards=b/c", "invalid shard address"),
        ("/db?cluster=a&shards=b:99999", "port must be"),
    ],
)
def test_a_bad_url_is_explained(tail, complaint):
    with pytest.raises(ValueError, match=complaint):
        ClickHouseExporter(parse(f"clickhouse://127.0.0.1{tail}"))


def test_shards_are_reached_as_the_endpoint_is():
    database = database_of(parse("clickhouse+https://[::1]:99?cluster=c&shards=[::1],localhost:7"))
    assert database == ("ebpfprof", "c", ("https://[::1]:99", "https://localhost:7"))


def test_definitions_of_format_1_never_change():
    inlined = (Line(Function("g\udcff", "", "g.h", 8), 9),)
    mapping = Mapping("/bin/x", 1, 2, 3, "c0")
    leaf = Location(Function("f", "_Z1fv", "f.cc", 3), mapping, 4, 12, inlined)
    assert encoding.unpack_window(encoding.pack_window(window(sample([leaf], 1)))).definitions == {
        0x15FBE6141CA8FFF: rb'["/bin/x","c0",["g\udcff","","g.h",8,9],["f","_Z1fv","f.cc",3,12]]',
        0xBDF6D58C0055682A: (0x15FBE6141CA8FFF).to_bytes(8, "little"),
    }


def test_values_are_not_in_the_sql():
    one, other = (
        SqlCondition(EVER._replace(since_ns=time, matchers=(Matcher("service", s), Matcher(s, s))))
        for time, s in ((0, "a"), (10**18, "' OR 1 --"))
    )
    assert (one.samples, one.values.columns) == (other.samples, other.values.columns)


def test_a_damaged_or_foreign_batch_is_rejected():
    packed = encoding.pack_window(window(sample("f", 1)))
    for damaged in (b"", packed[:-1], b"\2" + packed[1:]):
        with pytest.raises(RejectedError):
            ClickHouseExporter(ENDPOINT).deliver(damaged, None)


@pytest.mark.parametrize(
    ("status", "body", "verdict"),
    [
        (500, b"Code: 252, e.displayText() = DB::Exception: Too many parts", (10, None)),
        (403, b"Code: 516. DB::Exception: Authentication failed", (0, None)),
        (500, b"Code: 33. DB::Exception: Cannot read all data", (0, 10)),
        (502, b"<html>Bad Gateway</html>", (0, None)),
        (200, b"<html>Welcome!</html>", (0, None)),
        (500, b"Code: 131. DB::Exception: Too large string size", "rejected"),
        (413, b"<html>Request Entity Too Large</html>", "rejected"),
    ],
)
def test_a_batch_is_kept_unless_it_is_at_fault(status, body, verdict):
    with pytest.raises((RetryError, RejectedError)) as raised:
        ClickHouseExporter(ENDPOINT).deliver(
            encoding.pack_window(window(sample("f", 1))), Refusing(status, body)
        )
    error = raised.value
    is_kept = isinstance(error, RetryError)
    assert ((error.after_s, error.max_attempts) if is_kept else "rejected") == verdict


def test_a_login_page_that_takes_the_servers_place_acknowledges_nothing():
    writer, packed = ClickHouseExporter(ENDPOINT), encoding.pack_window(window(sample("f", 1)))
    writer.deliver(packed, Refusing(200, (1).to_bytes(4, "little")))  # the tables' version
    with pytest.raises(RetryError):
        writer.deliver(packed, Refusing(200, b"<html>Please log in</html>"))
