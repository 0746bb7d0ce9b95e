"""The agent's settings: flags, the environment, TOML, and what deploy/ gives it."""

import shutil

import pytest
import yaml
from kubernetes_validate import validate

from ebpfprof.agent.settings import ListenAddress
from ebpfprof.cli.agent import read_settings
from ebpfprof.errors import UsageError
from ebpfprof.store.layout import DEFAULT_FOLDER

from support.profiler import EBPFPROF
from support.tools import REPOSITORY, run

DEPLOY = REPOSITORY / "deploy"
CONFIG = """\
# Zürich
cgroup = "/system.slice"
frequency = 49
cpu_budget = "2%"
drop = ["comm=sshd"]
tenant = "all"

[label]
env = "prod"
rack = 7

[[push]]
url = "pyroscope://first"

[[push]]
url = "clickhouse+https://second/db"
user = "agent"
tenant = "own"
"""


@pytest.fixture
def read(tmp_path):
    def read(*arguments, toml=None, **environment):
        if toml is not None:
            (tmp_path / "a.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
            environment["CONFIG"] = str(tmp_path / "a.toml")
        variables = {f"EBPFPROF_{name}": value for name, value in environment.items()}
        return read_settings(list(map(str, arguments)), variables)

    return read


def test_defaults(read):
    settings = read("--all")
    assert (settings.frequency, settings.interval_s) == (19, 10)
    assert (settings.fixed.store, settings.fixed.listen) == (DEFAULT_FOLDER, None)
    assert read("--all", "--push", "parca://server").fixed.store is None
    assert read("--all", "--listen", ":7070").fixed.listen == ListenAddress("127.0.0.1", 7070)


def test_flags_over_the_environment_over_the_file(read):
    environment = {"FREQUENCY": "59", "INTERVAL": "1m", "LABEL": "env=test zone=a", "NODE": "n"}
    settings = read("--pid", "12", "-F", "69", "--label", "zone=b", toml=CONFIG, **environment)
    assert (settings.fixed.pids, settings.fixed.cgroup) == ([12], None)
    assert (settings.frequency, settings.interval_s, settings.cpu_budget) == (69, 60, 0.02)
    assert settings.labels == {"host": "n", "env": "test", "rack": "7", "zone": "b"}
    assert settings.drop == [("comm", "sshd")]


def test_a_destination_with_its_own_credentials_gets_no_others(read):
    settings = read(toml=CONFIG, TOKEN="s3cret", HEADER="X-Key=s3cret")
    assert [len(each.headers) for each in settings.endpoints] == [1, 0]
    found = [(each.tenant, each.user, each.token) for each in settings.endpoints]
    assert found == [("all", "", "s3cret"), ("own", "agent", "")]
    assert "s3cret" not in repr(settings) + repr(settings.endpoints)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_config_encodings_and_newlines(read, encoding, newline):
    assert read(toml=CONFIG.replace("\n", newline).encode(encoding)) == read(toml=CONFIG)


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ((), {}, "nothing to profile"),
        (("--all", "--pid", "1"), {}, "not both"),
        (("--all", "--intervall", "1"), {}, "unknown option --intervall; is it --interval?"),
        (("--all", "--token=s3cret"), {}, "use --token-file"),
        (("--all", "--push", "parca://me:s3cret@server"), {}, "holds a user or a password"),
        (("--all", "--push", "parca://a", "--push", "parca://a"), {}, "given twice"),
        (("--all", "--header", "s3cret"), {}, "NAME=VALUE"),
        (("--all", "--listen", "0.0.0.0:7070"), {}, "takes a token"),
        (("--all", "--listen", "70000"), {}, "expected an address"),
        (("--all", "--label", "a-b=c"), {}, "letters, digits and _"),
        (("--all", "--interval", "2h"), {}, "from 100ms to 1h"),
        (("--all", "--store-size", "5"), {}, "1M or more"),
        (("--all", "--token-file", "/no/file", "--push", "otlp://a"), {}, "cannot read /no/file"),
        (("--all",), {"CPU_BUDGET": "5"}, "EBPFPROF_CPU_BUDGET: invalid value '5'"),
        (("--all",), {"toml": "stor = 'x'"}, "a.toml: unknown key stor; is it store?"),
        (("--all",), {"toml": "[[push]]\nurl = 'otlp://a'\ntennant = 'x'"}, "is it tenant?"),
        (("--all",), {"toml": "[[push]]\ntenant = 'x'"}, "each push needs a url"),
        (("--all",), {"toml": "password = 's3cret'"}, "put it in a password-file"),
        (("--all",), {"toml": "store = ['a', 'b']"}, "give one value"),
        (("--all",), {"toml": "label = [['a']]"}, "give text or a number"),
        (("--all",), {"toml": "store = "}, "not valid TOML"),
        (("--all",), {"toml": "#" * (2 << 20)}, "over 1 MiB"),
    ],
)
def test_invalid_settings_are_explained(read, arguments, given, message):
    with pytest.raises(UsageError) as refusal:
        read(*arguments, **given)
    assert message in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


def test_ring_size(read):
    assert read("--all").fixed.options.ring_size == 0
    assert read("--all", toml='ring-size = "16M"').fixed.options.ring_size == 16 << 20


def test_unit(read, tmp_path):
    unit = tmp_path / "ebpfprof.service"
    text = (DEPLOY / unit.name).read_text().replace("/opt/ebpfprof/bin/ebpfprof", EBPFPROF)
    unit.write_text(text.replace("=kill", f"={shutil.which('kill')}"))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", unit) == ""
    assert read("--config", DEPLOY / "ebpfprof.toml").fixed.listen.is_loopback


def test_daemon_set(read):
    namespace, daemon_set = yaml.safe_load_all((DEPLOY / "daemonset.yaml").read_text())
    for resource in (namespace, daemon_set):
        validate(resource, "1.32", strict=True)
    [container] = daemon_set["spec"]["template"]["spec"]["containers"]
    names = [each["name"] for each in container["env"] if "valueFrom" in each]
    environment = {name.removeprefix("EBPFPROF_"): "given" for name in names}
    settings = read(*container["args"][1:], **environment)
    assert settings.fixed.listen.port == container["ports"][0]["containerPort"]
    assert (settings.labels["host"], settings.listen_token) == ("given", "given")
