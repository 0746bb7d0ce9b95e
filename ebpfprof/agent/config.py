"""Makes the agent's settings. Flags override the environment, which overrides the TOML file."""

import os
import tomllib
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from ebpfprof.agent.options import DESTINATION_OPTIONS, MAX_LABELS, OPTIONS, Option
from ebpfprof.agent.settings import AgentSettings, FixedSettings, PodSources
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import UsageError
from ebpfprof.export import endpoint
from ebpfprof.export.text_files import read_secret, read_text
from ebpfprof.session.request import check_single_target
from ebpfprof.store.layout import DEFAULT_FOLDER

Layer = dict[str, Any]  # the values from one source, by option name
_TARGETS = {"pid": "--pid", "cgroup": "--cgroup", "all": "--all", "command": "a command"}
_CREDENTIALS: Layer = {
    **dict.fromkeys(("user", "password-file", "token-file", "cert-file", "key-file")),
    "header": [],
}
SECRET_VARIABLES = ("EBPFPROF_PASSWORD", "EBPFPROF_TOKEN", "EBPFPROF_LISTEN_TOKEN")
_OTHER_VARIABLES = (
    "EBPFPROF_CACHE",
    "EBPFPROF_CONFIG",
    "EBPFPROF_DEBUG",
    "EBPFPROF_PURE",
    *SECRET_VARIABLES,
)
SECRET_KEYS = ("password", "token", "listen-token")
_PLURALS = {"labels": "label", "headers": "header", "pids": "pid"}


def load_settings(
    flags: Layer, command: list[str], environment: Mapping[str, str], path: str | None
) -> AgentSettings:
    """`flags` holds unparsed values, and `path` is that of --config."""
    top = _parse_layer(flags, OPTIONS, "--") | ({"command": command} if command else {})
    path = path or environment.get("EBPFPROF_CONFIG")
    stack = [_file_layer(path) if path else {}, _environment_layer(environment), top]
    given: Layer = {option.name: option.default_value() for option in OPTIONS}
    for layer in stack:
        # A layer's target replaces that of the layers below. Labels add up.
        if any(layer.get(name) for name in _TARGETS):
            given |= {"pid": [], "cgroup": None, "all": None}
        given |= layer | {"label": given["label"] + layer.get("label", [])}
    _check(given)

    node = given["node"] or os.uname().nodename
    listen_token = read_secret(given["listen-token-file"], environment.get("EBPFPROF_LISTEN_TOKEN"))
    if given["listen"] and not given["listen"].is_loopback and not listen_token:
        raise UsageError(
            f"listening on {given['listen']} takes a token: give --listen-token-file, "
            "or listen on 127.0.0.1"
        )
    return AgentSettings(
        fixed=_fixed(given, node),
        frequency=given["frequency"],
        interval_s=given["interval"],
        labels={k: v for k, v in {"host": node, **dict(given["label"])}.items() if v},
        keep=given["keep"],
        drop=given["drop"],
        cpu_budget=given["cpu-budget"],
        memory_budget=given["memory-budget"],
        retention_s=given["retention"],
        store_bytes=given["store-size"],
        spool_bytes=given["spool-size"],
        endpoints=_endpoints(given, environment),
        listen_token=listen_token,
    )


def _check(given: Layer) -> None:
    if not (targets := [shown for name, shown in _TARGETS.items() if given.get(name)]):
        raise UsageError("nothing to profile: give --all, --cgroup PATH, --pid N or -- COMMAND")
    check_single_target(targets, given["no-children"])
    if given["command-user"] and not given.get("command"):
        raise UsageError("--command-user is for a command, and selects no processes: leave it out")
    if len(dict(given["label"])) > MAX_LABELS:
        raise UsageError(f"there are too many labels: give at most {MAX_LABELS}")


def _fixed(given: Layer, node: str) -> FixedSettings:
    options = CaptureOptions(
        stack_limit=given["stack-limit"],
        ring_size=given["ring-size"] or 0,
        follow_children=not given["no-children"],
        loader=given["loader"],
    )
    token_file, ca_file = given["pod-api-token-file"] or "", given["pod-api-ca-file"] or ""
    return FixedSettings(
        pids=[pid for pids in given["pid"] for pid in pids],
        cgroup=given["cgroup"],
        command=given.get("command", []),
        command_user=given["command-user"],
        options=options,
        with_offcpu=bool(given["offcpu"]),
        with_lines=bool(given["inline"]),
        debug_dirs=given["debug-dir"],
        store=given["store"] or (None if given["push"] else DEFAULT_FOLDER),
        spool=given["spool"],
        listen=given["listen"],
        pods=PodSources(given["pod-logs"], given["pod-api"] or "", node, token_file, ca_file),
    )


def _endpoints(given: Layer, environment: Mapping[str, str]) -> list[endpoint.Endpoint]:
    found = [
        _endpoint(given, push if isinstance(push, dict) else {"url": push}, environment)
        for push in given["push"]
    ]
    names = [each.name for each in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{twice} is given twice as a destination: keep one")
    return found


def _endpoint(shared: Layer, own: Layer, environment: Mapping[str, str]) -> endpoint.Endpoint:
    try:
        parsed = endpoint.parse(own["url"])
    except ValueError as error:
        raise UsageError(f"--push: {error}") from None
    if own.keys() & _CREDENTIALS.keys():  # it must not get the secrets of another destination
        shared, environment = shared | _CREDENTIALS, {}
    given = shared | own
    return parsed._replace(
        ca_file=given["ca-file"] or "",
        cert_file=given["cert-file"] or "",
        key_file=given["key-file"] or "",
        tenant=given["tenant"] or parsed.tenant,
        user=given["user"] or parsed.user,
        password=read_secret(given["password-file"], environment.get("EBPFPROF_PASSWORD")),
        token=read_secret(given["token-file"], environment.get("EBPFPROF_TOKEN")),
        headers=dict(given["header"]),
    )


def _environment_layer(environment: Mapping[str, str]) -> Layer:
    """The items of a list are separated by spaces."""
    given = {
        option.name: text.split() if option.is_list else text
        for option in OPTIONS
        if (text := environment.get(option.variable, "").strip())
    }
    return _parse_layer(given, OPTIONS, "")


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """Returns warnings, not errors: Kubernetes sets such names for a service called ebpfprof."""
    known = [*_OTHER_VARIABLES, *(option.variable for option in OPTIONS)]
    ours = (name for name in environment if name.startswith("EBPFPROF_"))
    return [unknown_name("variable", name, known) for name in ours if name not in known]


def _file_layer(path: str) -> Layer:
    try:
        table = _normalize_keys(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    pushes = table.pop("push", [])
    layer = _parse_layer(table, OPTIONS, f"{path}: ")
    destinations = [_destination(each, path) for each in _as_list(pushes)]
    return layer | ({"push": destinations} if destinations else {})


def _destination(given: object, path: str) -> Layer:
    table = _normalize_keys(given) if isinstance(given, dict) else {"url": given}
    if not isinstance(url := table.pop("url", None), str):
        raise UsageError(f'{path}: each push needs a url, as in url = "clickhouse://db:8123"')
    return {"url": url, **_parse_layer(table, DESTINATION_OPTIONS, f"{path}: push.")}


def _normalize_keys(table: Mapping[str, object]) -> Layer:
    names = {key: key.lower().replace("_", "-") for key in table}
    return {_PLURALS.get(name, name): table[key] for key, name in names.items()}


def _parse_layer(given: Layer, options: Iterable[Option], prefix: str) -> Layer:
    """Messages put `prefix` before an option's name. Without one, they name its variable."""
    known, layer = {option.name: option for option in options}, {}
    for name, value in given.items():
        if name in SECRET_KEYS:
            raise UsageError(f"{prefix}{name} is a secret: put it in a {name}-file")
        if name not in known:
            raise UsageError(prefix + unknown_name("key", name, list(known)))
        option = known[name]
        try:
            items = [option.parse(_as_text(item)) for item in _as_list(value)]
            if len(items) != 1 and not option.is_list:
                raise ArgumentTypeError("give one value")
        except ArgumentTypeError as error:
            place = prefix + name if prefix else option.variable
            raise UsageError(f"{place}: {error}") from None
        layer[name] = items if option.is_list else items[0]
    return layer


def _as_list(value: object) -> list[Any]:
    if isinstance(value, dict) and "url" not in value:  # as in [label]
        return [f"{key}={_as_text(each)}" for key, many in value.items() for each in _as_list(many)]
    return value if isinstance(value, list) else [value]


def _as_text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ArgumentTypeError("give text or a number here")
    return str(value).lower() if isinstance(value, bool) else str(value)


def unknown_name(what: str, name: str, known: list[str]) -> str:
    near = get_close_matches(name, known, 1, 0.75)
    return f"unknown {what} {name}; " + (f"is it {near[0]}?" if near else "--help lists them")
