"""The guests, as arch/*/guest.toml describes them."""

import tomllib
from dataclasses import dataclass

from build_support.requirements import CHECKOUT


@dataclass(frozen=True)
class Guest:
    name: str
    debian_arch: str
    suite: str
    packages: list[str]  # in addition to those of every guest
    kernel: str  # a metapackage, so that no version is named
    kernel_suite: str
    qemu: str
    qemu_package: str
    qemu_flags: str
    console: str
    share_device: str
    triple: str  # TRIPLE-gcc compiles programs for this guest


def read_guests() -> dict[str, Guest]:
    """The table named after the CPU is complete. Other tables list only what differs from it."""
    guests = {}
    for path in sorted(CHECKOUT.glob("arch/*/guest.toml")):
        tables = tomllib.loads(path.read_text())
        for name, table in tables.items():
            guests[name] = Guest(name, **tables[path.parent.name] | table)
    return guests
