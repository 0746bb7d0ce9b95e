"""Reads the pprof files that tests record, with protobuf rather than with our own reader."""

import gzip
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ebpfprof.profile.schema import ProfileMessage

KERNEL = "[kernel.kallsyms]_stext"
MAIN = ("_start", "__libc_start_main", "__libc_start_call_main", "main")
THREAD = ("clone3", "start_thread")


class SourceFrame(NamedTuple):
    name: str
    file: str
    line: int
    start_line: int


@dataclass
class RecordedStack:
    user: tuple[str, ...]  # root first, without inlined frames
    kernel: tuple[str, ...]
    locations: list  # leaf first
    samples: int
    weight: int
    labels: dict
    values: dict  # by sample type


class Recorded:
    def __init__(self, path, stats=None, stdout=b"", stderr=""):
        self.path, self.stats, self.stdout, self.stderr = path, stats, stdout, stderr
        self.message = ProfileMessage.FromString(gzip.decompress(path.read_bytes()))
        self.strings = list(self.message.string_table)
        self.stacks = [self._stack(sample) for sample in self.message.sample]

    def _stack(self, sample):
        message, strings = self.message, self.strings
        locations = [message.location[number - 1] for number in sample.location_id]
        frames = [
            (
                strings[message.function[at.line[-1].function_id - 1].name],
                self.file_of(at) == KERNEL,
            )
            for at in reversed(locations)
        ]
        assert frames == sorted(frames, key=lambda frame: frame[1]), "kernel frames come last"
        values = {
            strings[t.type]: v for t, v in zip(message.sample_type, sample.value, strict=True)
        }
        return RecordedStack(
            tuple(name for name, in_kernel in frames if not in_kernel),
            tuple(name for name, in_kernel in frames if in_kernel),
            locations,
            values.get("samples", 1),  # only CPU profiles have this type
            values[strings[message.default_sample_type or message.sample_type[-1].type]],
            {strings[label.key]: strings[label.str] or label.num for label in sample.label},
            values,
        )

    def source(self, stack):
        """The user frames with the inlined ones among them, root first."""
        return tuple(
            self._source_frame(line)
            for location in reversed(stack.locations[len(stack.kernel) :])
            for line in reversed(location.line)
        )

    def _source_frame(self, line):
        function, strings = self.message.function[line.function_id - 1], self.strings
        name, file = strings[function.name], strings[function.filename]
        return SourceFrame(name, file, line.line, function.start_line)

    def mapping_of(self, location):
        return self.message.mapping[location.mapping_id - 1] if location.mapping_id else None

    def file_of(self, location):
        mapping = self.mapping_of(location)
        return self.strings[mapping.filename] if mapping else None

    def through(self, function):
        return [stack for stack in self.stacks if function in stack.user]

    def ending_in(self, function):
        """Unlike `through`, this leaves out the signal handler that ends a spinning program."""
        return [stack for stack in self.stacks if stack.user[-1:] == (function,)]

    def samples(self, function=None):
        """Counts the samples through `function`, or else all samples that were not lost."""
        if function:
            return sum(stack.samples for stack in self.through(function))
        return sum(stack.samples for stack in self.stacks) - self.lost()

    def lost(self):
        return self.samples("[incomplete: lost]")

    def weight(self, function):
        return sum(stack.weight for stack in self.through(function))

    def sums(self, function):
        """The total of each sample type, over the stacks through `function`."""
        stacks = self.through(function)
        types = [self.strings[kind.type] for kind in self.message.sample_type]
        return tuple(sum(stack.values[name] for stack in stacks) for name in types)

    def sample_types(self):
        return [f"{self.strings[t.type]}/{self.strings[t.unit]}" for t in self.message.sample_type]

    def chains(self):
        counts = Counter()
        for stack in self.stacks:
            counts[stack.user] += stack.samples
        return counts

    def assert_chain(self, *chain, outcome="complete", at_least=30):
        """Every sample with the chain's leaf has exactly that chain, and there are enough."""
        stacks = self.ending_in(chain[-1])
        found = {(stack.user, stack.labels["unwind"]) for stack in stacks}
        assert found == {(chain, outcome)}, self.chains().most_common(5)
        assert sum(stack.samples for stack in stacks) >= at_least
        return stacks
