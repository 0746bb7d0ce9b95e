"""What a recording has lost. pprof files keep the counts in comments."""

import re
from collections.abc import Iterable
from operator import add
from typing import NamedTuple

_COMMENT = re.compile(r"ebpfprof: lost_(\w+)=(\d{1,19})")  # files keep this text: never reword
_SENTENCES = {
    "samples": "{:,} samples were lost, and lack their stacks: raise --ring-size, or lower -F.",
    "events": "{:,} events were lost, so totals may be too low: raise --ring-size.",
    "records": "{:,} records of mappings were lost: stacks that needed them end as mappings-lost.",
    "throttles": "The kernel paused sampling {:,} times, so totals may be too low: lower -F.",
    "call_times": "{:,} calls were counted but not timed, as they were inlined or their end was "
    "not seen, so times are too low: --sample-type calls shows them.",
    "probe_gaps": "Probes were missing {:,} times, as after a fork or a dlopen, so totals may be "
    "too low.",
}


class Losses(NamedTuple):
    """Counts for a whole recording or host. Filtering samples does not change them."""

    samples: int = 0  # their weight is in the profile, under [incomplete: lost]
    events: int = 0  # of the modes other than cpu
    records: int = 0  # of mappings, forks, execs and exits
    throttles: int = 0
    call_times: int = 0  # traced calls without a duration
    probe_gaps: int = 0  # of traces and heap profiles

    def plus(self, other: "Losses") -> "Losses":
        return Losses(*map(add, self, other))

    def sentences(self) -> list[str]:
        return [_SENTENCES[name].format(n) for name, n in self._asdict().items() if n]

    def comments(self) -> list[str]:
        return [f"ebpfprof: lost_{name}={n}" for name, n in self._asdict().items() if n]


def split_comments(comments: Iterable[str]) -> tuple[Losses, tuple[str, ...]]:
    """Returns the losses in the comments, and the remaining comments."""
    counts, others = dict.fromkeys(Losses._fields, 0), []
    for comment in comments:
        match = _COMMENT.fullmatch(comment)
        if match and match[1] in counts:
            counts[match[1]] += int(match[2])
        else:
            others.append(comment)
    return Losses(**counts), tuple(others)
