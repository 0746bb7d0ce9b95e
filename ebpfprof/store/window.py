"""What an agent makes every few seconds."""

from typing import NamedTuple

from ebpfprof.profile.model import Profile, ValueType

SAMPLE_TYPES = {  # of each kind of window
    "cpu": (ValueType("samples", "count"), ValueType("cpu", "nanoseconds")),
    "offcpu": (ValueType("off_cpu", "nanoseconds"),),
}
KINDS = tuple(SAMPLE_TYPES)


class ProfileWindow(NamedTuple):
    """Its profile's default sample type is its weight, in nanoseconds.

    All labels are strings, with names of the form [A-Za-z_][A-Za-z0-9_]*. Every sample has one
    called `service`, and none that the window has too.
    """

    id: str  # 32 hexadecimal digits that no other window has, on any host
    kind: str
    labels: dict[str, str]  # of all its samples: `host`, and the static ones
    profile: Profile
