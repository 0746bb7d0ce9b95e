"""Makes one whole of the layers: flags over the environment, and that over the file."""

import os
from collections.abc import Mapping

from ebpfprof.agent.settings import Fixed, PodSources, Settings
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli.agent import layers
from ebpfprof.cli.agent.layers import Layer
from ebpfprof.cli.agent.options import MAX_LABELS
from ebpfprof.cli.sampling import refuse_conflicts
from ebpfprof.errors import UsageError
from ebpfprof.export import endpoint
from ebpfprof.store.layout import DEFAULT_FOLDER

_TARGETS = {"pid": "--pid", "cgroup": "--cgroup", "all": "--all", "command": "a command"}
_CREDENTIALS: Layer = {
    **dict.fromkeys(("user", "password-file", "token-file", "cert-file", "key-file")),
    "header": [],
}


def read_settings(arguments: list[str], environment: Mapping[str, str]) -> Settings:
    flags, path = layers.from_flags(arguments)
    path = path or environment.get("EBPFPROF_CONFIG")
    stack = [layers.from_file(path) if path else {}, layers.from_environment(environment), flags]
    given = layers.defaults()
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
    return Settings(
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
    refuse_conflicts(targets, given["no-children"])
    if given["command-user"] and not given.get("command"):
        raise UsageError("--command-user is for a command, and selects no processes: leave it out")
    if len(dict(given["label"])) > MAX_LABELS:
        raise UsageError(f"there are too many labels: give at most {MAX_LABELS}")


def _fixed(given: Layer, node: str) -> Fixed:
    options = CaptureOptions(
        stack_limit=given["stack-limit"],
        ring_size=given["ring-size"] or 0,
        follow_children=not given["no-children"],
        loader=given["loader"],
        jit_maps=given["jit-maps"],
        ask_dotnet=bool(given["ask-dotnet"]),
    )
    token_file, ca_file = given["pod-api-token-file"] or "", given["pod-api-ca-file"] or ""
    return Fixed(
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
    secret = (layers.read_text(path) if path else from_environment or "").strip()
    if not secret.isprintable() or (path and not secret):
        raise UsageError(f"{path or 'a variable'} has to hold its secret on one line, and no more")
    return secret
