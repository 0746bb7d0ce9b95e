"""Which programs a profile's weight lies in."""

import os
from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Labels, Profile

_SHORT_ID = 12  # as `docker ps` shows it


class Program(NamedTuple):
    name: str
    owner: str  # its container or its unit, if any


def program_weights(profile: Profile) -> Counter[Program]:
    weights: Counter[Program] = Counter()
    labels: Labels = ()
    program = Program("", "")
    for sample in profile.samples:
        if sample.labels is not labels:  # a thread's samples lie together, and share them
            labels = sample.labels
            program = _program_of({key: str(value) for key, value in labels})
        weights[program] += sample.values[profile.default_type]
    return weights


def _program_of(labels: dict[str, str]) -> Program:
    name = os.path.basename(labels.get("executable", "")) or labels.get("comm", "")
    if container := labels.get("container_id"):
        return Program(name, f"container {container[:_SHORT_ID]}")
    return Program(name, labels.get("systemd_unit", ""))
