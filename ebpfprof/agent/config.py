"""Makes one whole of the layers: flags over the environment, and that over the file."""

import codecs
import os
import tomllib
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from ebpfprof.agent import config
from ebpfprof.agent.options import MAX_LABELS, OF_DESTINATIONS, OPTIONS, Option
from ebpfprof.agent.settings import AgentSettings, FixedSettings, PodSources
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli.agent.arguments import parser
from ebpfprof.cli.sampling import split_off_command
from ebpfprof.errors import UsageError, reason_of
from ebpfprof.export import endpoint
from ebpfprof.session.request import check_single_target
from ebpfprof.store.layout import DEFAULT_FOLDER

_TARGETS = {"pid": "--pid", "cgroup": "--cgroup", "all": "--all", "command": "a command"}
_CREDENTIALS: Layer = {
    **dict.fromkeys(("user", "password-file", "token-file", "cert-file", "key-file")),
    "header": [],
}


def read_settings(arguments: list[str], environment: Mapping[str, str]) -> AgentSettings:
    flags, path = config.from_flags(arguments)
    path = path or environment.get("EBPFPROF_CONFIG")
    stack = [config.from_file(path) if path else {}, config.from_environment(environment), flags]
    given = config.defaults()
    for layer in stack:
        # A target replaces the one below it, and labels add up.
        if any(layer.get(name) for name in _TARGETS):
            given |= {"pid": [], "cgroup": None, "all": None}
        given |= layer | {"label": given["label"] + layer.get("label", [])}
    _check(given)

    node = given["node"] or os.uname().nodename
    listen_token = _secret(given["listen-token-file"], environment.get("EBPFPROF_LISTEN_TOKEN"))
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
        raise UsageError("say what to profile: --all, --cgroup PATH, --pid N or -- COMMAND")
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
        jit_maps=given["jit-maps"],
        ask_dotnet=bool(given["ask-dotnet"]),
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
    if own.keys() & _CREDENTIALS.keys():  # it is not to see another's secrets
        shared, environment = shared | _CREDENTIALS, {}
    given = shared | own
    return parsed._replace(
        ca_file=given["ca-file"] or "",
        cert_file=given["cert-file"] or "",
        key_file=given["key-file"] or "",
        tenant=given["tenant"] or parsed.tenant,
        user=given["user"] or parsed.user,
        password=_secret(given["password-file"], environment.get("EBPFPROF_PASSWORD")),
        token=_secret(given["token-file"], environment.get("EBPFPROF_TOKEN")),
        headers=dict(given["header"]),
    )


def _secret(path: str | None, from_environment: str | None) -> str:
    secret = (config.read_text(path) if path else from_environment or "").strip()
    if not secret.isprintable() or (path and not secret):
        raise UsageError(f"{path or 'a variable'} has to hold its secret on one line, and no more")
    return secret


# MERGED: Reads the options from flags, from the environment and from a TOML file.


Layer = dict[str, Any]  # by the options' names

SECRET_VARIABLES = ("EBPFPROF_PASSWORD", "EBPFPROF_TOKEN", "EBPFPROF_LISTEN_TOKEN")
MAX_FILE_BYTES = 1 << 20

_OTHER_VARIABLES = ("EBPFPROF_CONFIG", "EBPFPROF_DEBUG", "EBPFPROF_PURE", *SECRET_VARIABLES)
_SECRET_KEYS = ("password", "token", "listen-token")
_PLURALS = {"labels": "label", "headers": "header", "pids": "pid"}


def defaults() -> Layer:
    return {o.name: o.read(o.default) if o.default else [] if o.is_list else None for o in OPTIONS}


def from_flags(arguments: list[str]) -> tuple[Layer, str | None]:
    """And the path of the TOML file."""
    flags, command = split_off_command(arguments)
    parsed, strays = parser().parse_known_args(flags)
    if strays:  # its value may be a secret
        flag = strays[0].partition("=")[0]
        if flag.removeprefix("--") in _SECRET_KEYS:
            raise UsageError(f"anyone can read a command line: use {flag}-file instead of {flag}")
        raise UsageError(_unknown("option", flag, [f"--{option.name}" for option in OPTIONS]))
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    path = given.pop("config", None)
    layer = _read(given, OPTIONS, "--{}")
    return layer | ({"command": command} if command else {}), path


def from_environment(environment: Mapping[str, str]) -> Layer:
    """A list's items are parted by spaces."""
    given = {
        option.name: text.split() if option.is_list else text
        for option in OPTIONS
        if (text := environment.get(option.variable, "").strip())
    }
    return _read(given, OPTIONS, "{variable}")


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """No mistake for certain: Kubernetes sets such names for a service that is called ebpfprof."""
    known = [*_OTHER_VARIABLES, *(option.variable for option in OPTIONS)]
    ours = (name for name in environment if name.startswith("EBPFPROF_"))
    return [_unknown("variable", name, known) for name in ours if name not in known]


def from_file(path: str) -> Layer:
    try:
        table = _by_option(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    pushes = table.pop("push", [])
    layer = _read(table, OPTIONS, f"{_braced(path)}: {{}}")
    destinations = [_destination(each, path) for each in _listed(pushes)]
    return layer | ({"push": destinations} if destinations else {})


def read_text(path: str) -> str:
    """As editors on any system save it."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {reason_of(error)}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} has over {MAX_FILE_BYTES >> 20} MiB: is it the right file?")
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8: save it in that encoding") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _destination(given: object, path: str) -> Layer:
    table = _by_option(given) if isinstance(given, dict) else {"url": given}
    if not isinstance(url := table.pop("url", None), str):
        raise UsageError(f'{path}: each push needs a url, as in url = "clickhouse://db:8123"')
    return {"url": url, **_read(table, OF_DESTINATIONS, f"{_braced(path)}: push.{{}}")}


def _by_option(table: Mapping[str, object]) -> Layer:
    names = {key: key.lower().replace("_", "-") for key in table}
    return {_PLURALS.get(name, name): table[key] for key, name in names.items()}


def _read(given: Layer, options: Iterable[Option], place: str) -> Layer:
    """`place` is a format for an option's name in messages."""
    known, layer = {option.name: option for option in options}, {}
    for name, value in given.items():
        if name in _SECRET_KEYS:
            raise UsageError(f"{place.format(name)} is a secret: put it in a {name}-file")
        if name not in known:
            raise UsageError(place.format(_unknown("key", name, list(known))))
        option = known[name]
        try:
            items = [option.read(_as_text(item)) for item in _listed(value)]
            if len(items) != 1 and not option.is_list:
                raise ArgumentTypeError("give one value")
        except ArgumentTypeError as error:
            raise UsageError(f"{place.format(name, variable=option.variable)}: {error}") from None
        layer[name] = items if option.is_list else items[0]
    return layer


def _listed(value: object) -> list[Any]:
    if isinstance(value, dict) and "url" not in value:  # as in [label]
        return [f"{key}={_as_text(each)}" for key, many in value.items() for each in _listed(many)]
    return value if isinstance(value, list) else [value]


def _as_text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ArgumentTypeError("give text or a number here")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _braced(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _unknown(what: str, name: str, known: list[str]) -> str:
    near = get_close_matches(name, known, 1, 0.75)
    return f"unknown {what} {name}; " + (f"is it {near[0]}?" if near else "--help lists them")
