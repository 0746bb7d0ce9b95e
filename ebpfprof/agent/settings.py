"""What an agent is told."""

from collections.abc import Mapping
from ipaddress import ip_address
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.export.endpoint import Endpoint


class LabelRule(NamedTuple):
    label: str
    glob: str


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
    logs: str  # the folder that has the kubelet's pods/ and containers/
    api: str
    node: str
    token_file: str
    ca_file: str


class FixedSettings(NamedTuple):
    """Changing these takes a restart."""

    pids: list[int]
    cgroup: str | None
    command: list[str]  # with none of these three, all is recorded
    command_user: str | None
    options: CaptureOptions  # but for the frequency
    with_offcpu: bool
    with_lines: bool
    debug_dirs: list[str]
    store: str | None
    spool: str | None
    listen: ListenAddress | None
    pods: PodSources

    def differences(self, other: "FixedSettings") -> list[str]:
        """In the user's terms."""
        names = [name for name in self._fields if getattr(self, name) != getattr(other, name)]
        return [_OPTIONS.get(name, name) for name in names]


_OPTIONS = {
    "pids": "pid",
    "options": "stack-limit, ring-size, loader, jit-maps, ask-dotnet or no-children",
    "with_offcpu": "offcpu",
    "with_lines": "inline",
    "debug_dirs": "debug-dir",
    "pods": "where pods' names come from",
}


class AgentSettings(NamedTuple):
    fixed: FixedSettings
    frequency: int
    interval_s: float
    labels: Mapping[str, str]  # `host` among them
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
