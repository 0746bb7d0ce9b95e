import pytest

from ebpfprof.export.endpoint import parse


@pytest.mark.parametrize(
    ("text", "url", "name"),
    [
        ("pyroscope://host", "http://host:4040", "pyroscope://host:4040"),
        ("pyroscope+http://Host:80/", "http://host:80", "pyroscope://host:80"),
        ("parca+https://host/a/b/", "https://host:7070", "parca+https://host:7070/a/b"),
        ("otlp://[::1]", "http://[::1]:4318", "otlp://[::1]:4318"),
        ("clickhouse://host/db?cluster=c", "http://host:8123", "clickhouse://host:8123/db"),
        ("clickhouse+https://host", "https://host:8443", "clickhouse+https://host:8443"),
    ],
)
def test_urls(text, url, name):
    endpoint = parse(text)
    assert (endpoint.url, endpoint.name) == (url, name)
    assert parse(name) == endpoint._replace(parameters={})


def test_the_path_and_the_query_are_for_the_exporter():
    endpoint = parse("clickhouse://host/db?cluster=a%40b")
    assert (endpoint.path, endpoint.parameters) == ("db", {"cluster": "a@b"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("https://host/hunter2", r"start it with KIND\+https://"),
        ("host:4040", "one of pyroscope, parca, otlp, clickhouse"),
        ("parca+grpc://host", "must start with KIND://"),
        ("parca://", "no host"),
        ("parca://[::1", "IPv6"),
        ("parca://host:0", "port"),
        ("parca://user:hunter2", "port"),
        ("parca://host/a b", "%XX"),
        ("parca://host?x=hunter2", "takes no parameters"),
        ("parca://user:hunter2@host", "in a file or the environment"),
        ("https://user:a/#?hunter2@host", "in a file or the environment"),
        ("clickhouse://host?Password=hunter2", "in a file or the environment"),
    ],
)
def test_bad_urls_are_explained_and_not_echoed(text, words):
    with pytest.raises(ValueError, match=words) as raised:
        parse(text)
    assert "hunter2" not in str(raised.value)


def test_no_secret_is_shown():
    secrets = {"password": "hunter2", "token": "hunter2", "headers": {"Key": "hunter2"}}
    endpoint = parse("parca://host")._replace(**secrets)
    assert f"{endpoint} {endpoint!r}" == " ".join(["<Endpoint parca://host:7070>"] * 2)
