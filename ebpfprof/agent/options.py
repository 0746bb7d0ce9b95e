"""The agent's options. Each is a flag, an environment variable, and a key in the TOML file."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.agent.settings import LabelRule, ListenAddress
from ebpfprof.capture.options import LOADERS
from ebpfprof.session import values
from ebpfprof.store.layout import DEFAULT_FOLDER

MAX_LABELS = 16  # Pyroscope takes 30, ours included

_NAME = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,127}")
_HEADER = re.compile(r"([A-Za-z0-9-]+) *[:=] *([ -~]*)")
_ADDRESS = re.compile(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})")
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_INTERVALS_S = (0.1, 3600)
_MAX_VALUE_CHARACTERS = 1024


class Option(NamedTuple):
    name: str
    parse: Callable[[str], object]
    metavar: str  # empty for a switch
    help: str
    default: str = ""
    is_list: bool = False
    letter: str = ""

    @property
    def variable(self) -> str:
        return f"EBPFPROF_{self.name.upper().replace('-', '_')}"

    def default_value(self) -> object:
        if self.default:
            return self.parse(self.default)
        return [] if self.is_list else None


def _switch(text: str) -> bool:
    if (answer := _SWITCHES.get(text.strip().lower())) is None:
        raise values.invalid(text, "true or false")
    return answer


def _interval(text: str) -> float:
    if not _INTERVALS_S[0] <= (seconds := values.duration(text)) <= _INTERVALS_S[1]:
        raise values.invalid(text, "a duration from 100ms to 1h")
    return seconds


def _pair(text: str) -> LabelRule:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not _NAME.fullmatch(name) or len(value) > _MAX_VALUE_CHARACTERS:
        raise values.invalid(
            text[:80],
            "NAME=VALUE, where a name has letters, digits and _, "
            f"and a value up to {_MAX_VALUE_CHARACTERS} characters",
        )
    return name, value


def _header(text: str) -> tuple[str, str]:
    if not (match := _HEADER.fullmatch(text.strip())):  # it may be a secret, so it is not shown
        raise ArgumentTypeError("a header has to be NAME=VALUE, in ASCII")
    return match[1], match[2]


def _share(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]*)?|\.[0-9]+) ?%", text.strip())
    if not match or not float(match[1]):
        raise values.invalid(text, "a share of a core, such as 5% or 0.5%")
    return float(match[1]) / 100


def _address(text: str) -> ListenAddress:
    match = _ADDRESS.fullmatch(text.strip().removeprefix("http://").removesuffix("/"))
    if not match or int(match[3]) > 0xFFFF:
        raise values.invalid(text, "an address such as 7070 or 0.0.0.0:7070")
    return ListenAddress(match[1] or match[2] or "127.0.0.1", int(match[3]))


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip() not in choices:
            raise values.invalid(text, f"one of {', '.join(choices)}")
        return text.strip()

    return parse


def _api(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s@?#]+", text.strip()):
        raise ArgumentTypeError("give a URL with no password, such as https://10.0.0.1:443")
    return text.strip().rstrip("/")


def _text(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ArgumentTypeError("it is empty: give a value, or leave it out")
    return text.strip()


TARGETS = (
    Option("pid", values.pids, "N[,N]", "these processes and their children", "", True, "p"),
    Option("cgroup", values.cgroup, "PATH", "a cgroup and those below it"),
    Option("all", _switch, "", "every process, and the kernel's threads", letter="a"),
)
# In the TOML file, each destination can override these.
DESTINATION_OPTIONS = (
    Option("ca-file", _text, "FILE", "the CA that destinations' certificates must come from"),
    Option("cert-file", _text, "FILE", "a client certificate for the destinations"),
    Option("key-file", _text, "FILE", "the certificate's key"),
    Option("tenant", _text, "NAME", "sent as X-Scope-OrgID"),
    Option("user", _text, "NAME", "the user, for basic authentication"),
    Option("password-file", _text, "FILE", "holds the password; or set EBPFPROF_PASSWORD"),
    Option("token-file", _text, "FILE", "holds a bearer token; or set EBPFPROF_TOKEN"),
    Option("header", _header, "NAME=VALUE", "an extra HTTP header", is_list=True),
)
OPTIONS = (
    *TARGETS,
    Option("command-user", _text, "NAME", "run COMMAND as NAME (default: the user who ran sudo)"),
    Option("no-children", _switch, "", "leave out child processes"),
    Option("frequency", values.frequency, "HZ", "samples a second on each CPU", "19", letter="F"),
    Option("interval", _interval, "TIME", "the length of a window", "10s"),
    Option("offcpu", _switch, "", "also profile where threads wait"),
    Option("inline", _switch, "", "add lines, and native code's inlined frames, at more cost"),
    Option("debug-dir", values.folder, "DIR", "look for debug files in DIR", is_list=True),
    Option("stack-limit", values.stack_limit, "SIZE", "stack bytes copied per sample", "512K"),
    Option("ring-size", values.ring_size, "SIZE", "BPF's buffer of samples (default: automatic)"),
    Option("loader", _one_of("auto", *LOADERS), "NAME", "how BPF is loaded", "auto"),
    Option("label", _pair, "NAME=VALUE", "a label for all samples", is_list=True),
    Option("keep", _pair, "LABEL=GLOB", "keep only samples that match a rule", is_list=True),
    Option("drop", _pair, "LABEL=GLOB", "drop samples that match a rule", is_list=True),
    Option("cpu-budget", _share, "PERCENT", "of a core; above it, sample less often", "10%"),
    Option("memory-budget", values.size, "SIZE", "above it, drop the caches", "250M"),
    Option("store", _text, "DIR", f"keep windows here (without --push, {DEFAULT_FOLDER})"),
    Option("retention", values.duration, "TIME", "how long the store keeps windows", "14d"),
    Option("store-size", values.size, "SIZE", "the store's maximum size", "2G"),
    Option("push", _text, "URL", "send windows to a server; may be repeated", is_list=True),
    Option("spool", _text, "DIR", "where windows wait to be sent (default: in the store)"),
    Option("spool-size", values.size, "SIZE", "the spool's maximum size per server", "256M"),
    *DESTINATION_OPTIONS,
    Option("listen", _address, "[HOST:]PORT", "serve /metrics, /healthz and /debug/pprof/profile"),
    Option("listen-token-file", _text, "FILE", "needed beyond loopback; or EBPFPROF_LISTEN_TOKEN"),
    Option("pod-logs", _text, "DIR", "has the kubelet's pods and containers folders", "/var/log"),
    Option("pod-api", _api, "URL", "also ask this API server for pods' names"),
    Option("pod-api-token-file", _text, "FILE", "holds the token for --pod-api"),
    Option("pod-api-ca-file", _text, "FILE", "the CA of --pod-api"),
    Option("node", _text, "NAME", "the label `host`, and our node's name (default: the host name)"),
)
