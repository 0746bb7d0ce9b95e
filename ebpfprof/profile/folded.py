"""Writes folded stacks: a line per stack, root first, as flame graph tools read them."""

# Compiled with mypyc.

import re
from collections.abc import Iterator

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import is_difference
from ebpfprof.profile.model import NUMBER_BYTES, Profile, Sample
from ebpfprof.profile.stacks import StackEncoder, functions_of, locations_of, names_of
from ebpfprof.text import printable

_NUMBERED = re.compile(r"(^| )[0-9.]+$")


def encode(profile: Profile) -> Iterator[bytes]:
    # By convention the number is a count of samples, which is right if all weigh the same.
    column = 0 if profile.period_type.name == "cpu" else profile.default_type
    groups = functions_of(locations_of(profile)).values()
    names = sorted({function.name for group in groups for function in group})
    # Big-endian ranks sort as the names do.
    ranks = {name: rank.to_bytes(NUMBER_BYTES, "big") for rank, name in enumerate(names)}
    totals: dict[bytes, int] = {}
    samples: dict[bytes, Sample] = {}
    ranked = _encoder(ranks)
    for sample in profile.samples:
        stack = ranked.encoded(sample)
        totals[stack] = totals.get(stack, 0) + sample.values[column]
        samples[stack] = sample
    if is_difference(profile) or min(totals.values(), default=0) < 0:
        raise ProfilerError("folded stacks cannot hold a difference: write .pb.gz, .html or .svg")

    stacks = sorted([stack for stack, total in totals.items() if total])
    end = ";" if _end_in_numbers([samples[stack] for stack in stacks]) else ""
    written = _encoder({name: f"{printable(name).replace(';', ':')};".encode() for name in names})
    for stack in stacks:
        yield written.encoded(samples[stack])[:-1] + f"{end} {totals[stack]}\n".encode()


def _encoder(by_name: dict[str, bytes]) -> StackEncoder:
    return StackEncoder(
        lambda at: b"".join([by_name[name] for name in names_of(at)[::-1]]), is_root_first=True
    )


def _end_in_numbers(samples: list[Sample]) -> bool:
    """Without a final ";", such names would be read as the base counts of a difference."""
    names = {leaf.innermost().name if leaf else "" for leaf in {each.leaf() for each in samples}}
    return all(_NUMBERED.search(name) for name in names) and any(" " in name for name in names)
