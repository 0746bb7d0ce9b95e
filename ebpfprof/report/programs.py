"""Which programs a profile's weight lies in."""

# Compiled with mypyc.

import os
from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Profile, alike_runs

_SHORT_ID = 12  # as `docker ps` shows it


class Program(NamedTuple):
    name: str
    owner: str  # its container or its unit, if any


def program_weights(profile: Profile) -> Counter[Program]:
    weights: Counter[Program] = Counter()
    column = profile.default_type
    for samples in alike_runs(profile.samples):
        program = _program_of({key: str(value) for key, value in samples[0].labels})
        weights[program] += sum(sample.values[column] for sample in samples)
    return weights


def _program_of(labels: dict[str, str]) -> Program:
    name = os.path.basename(labels.get("executable", "")) or labels.get("comm", "")
    if container := labels.get("container_id"):
        return Program(name, f"container {container[:_SHORT_ID]}")
    return Program(name, labels.get("systemd_unit", ""))
