"""The guests, as arch/*/guest.toml describes them."""

import tomllib
from dataclasses import dataclass

from vagrant.host import CHECKOUT


@dataclass(frozen=True)
class Guest:
    name: str
    debian_arch: str
    suite: str
    packages: list[str]  # beyond those that every guest has
    kernel: str  # a metapackage, which outlives any one version
    kernel_suite: str
    qemu: str
    qemu_package: str
    qemu_flags: str
    console: str
    share_device: str
    triple: str  # TRIPLE-gcc compiles programs for this guest


def read_guests() -> dict[str, Guest]:
    """The table named after the CPU is whole. Any other lists how it differs from that one."""
    guests = {}
    for path in sorted(CHECKOUT.glob("arch/*/guest.toml")):
        tables = tomllib.loads(path.read_text())
        for name, table in tables.items():
            guests[name] = Guest(name, **tables[path.parent.name] | table)
    return guests
