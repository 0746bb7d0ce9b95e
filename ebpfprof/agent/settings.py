"""The agent's settings, as config.py makes them."""

from collections.abc import Mapping
from ipaddress import ip_address
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.export.endpoint import Endpoint

LabelRule = tuple[str, str]  # a label's name, and a glob for its value


class ListenAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class PodSources(NamedTuple):
    logs: str  # the folder with the kubelet's pods/ and containers/
    api: str
    node: str
    token_file: str
    ca_file: str


class FixedSettings(NamedTuple):
    """The settings that only a restart can change."""

    pids: list[int]
    cgroup: str | None
    command: list[str]  # without pids, a cgroup or a command, everything is profiled
    command_user: str | None
    options: CaptureOptions  # except the frequency
    with_offcpu: bool
    with_lines: bool
    debug_dirs: list[str]
    store: str | None
    spool: str | None
    listen: ListenAddress | None
    pods: PodSources

    def differences(self, other: "FixedSettings") -> list[str]:
        """Returns the names of the options that differ."""
        names = [name for name in self._fields if getattr(self, name) != getattr(other, name)]
        return [_OPTIONS.get(name, name) for name in names]


_OPTIONS = {
    "pids": "pid",
    "options": "stack-limit, ring-size, loader or no-children",
    "with_offcpu": "offcpu",
    "with_lines": "inline",
    "debug_dirs": "debug-dir",
    "pods": "pod-logs, pod-api or node",
}


class AgentSettings(NamedTuple):
    fixed: FixedSettings
    frequency: int
    interval_s: float
    labels: Mapping[str, str]  # including `host`
    keep: list[LabelRule]
    drop: list[LabelRule]
    cpu_budget: float  # in cores
    memory_budget: int
    retention_s: float
    store_bytes: int
    spool_bytes: int
    endpoints: list[Endpoint]
    listen_token: str

    def __repr__(self) -> str:
        return "Settings(...)"  # they hold secrets
