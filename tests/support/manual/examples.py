"""Finds the examples in the manual. Every code block is one, unless its language is `text`."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

from support.tools import REPOSITORY

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob("docs/**/*.md")),
]

# The commands that are not run as written: how each starts, and the test that comes closest.
TESTED_ELSEWHERE = {
    # These install, and run the tests.
    r"(sudo )?scripts/(test|setup)\b": "test_scripts_accept_their_options",
    # Each takes minutes, and needs a quiet machine.
    r"(\S+ )*\S*python benchmarks/": "test_benchmarks_accept_their_arguments",
    # A boot is too slow for one command. These tests use the same options, and share one boot.
    r"vagrant/run \S+ -- uname": "test_guest_is_the_machine_it_is_named_for",
    r"vagrant/run \S+ --share ": "test_arguments_output_and_status_pass_through",
    r"ebpfprof replay .*\$\(vagrant/run ": "test_a_capture_gives_the_same_profile_on_another_cpu",
    # It recompiles all of Go's runtime.
    r"go build -pgo=": "test_a_profile_drives_pgo",
    # It needs a hypervisor.
    r"cd vagrant && vagrant up": "test_the_support_matrix_lists_the_vagrantfile_as_not_run",
}

_SYNOPSIS = re.compile(r"(?m)^(ebpfprof|vagrant/run) .*(\[[A-Z]+\]\.\.\.|\bGUEST\b).*")
_DIAGRAM = re.compile("[─│►]")


class Example(NamedTuple):
    line: int
    language: str  # or "synopsis", for a command's grammar
    text: str  # one shell command, or a whole block in another language

    @property
    def is_runnable(self):
        return self.language != "synopsis" and not any(
            re.match(start, self.text) for start in TESTED_ELSEWHERE
        )


def examples_of(page):
    return list(examples_in((REPOSITORY / page).read_text()))


def examples_in(markdown):
    for token in MarkdownIt().parse(markdown):
        if token.type not in ("fence", "code_block"):
            continue
        language, block = token.info.strip(), token.content
        first_line = token.map[0] + 1 + (token.type == "fence")
        if language == "text" or (not language and _DIAGRAM.search(block)):
            assert not re.search(r"(?m)^ *(\$|sudo) ", block), "a command is marked as text"
            language, matches = "synopsis", _SYNOPSIS.finditer(block)
        elif language in ("", "sh", "bash"):
            language, matches = "sh", re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", block)
        else:
            matches = [re.match(r"(?s).*", block)]
        for match in matches:
            yield Example(first_line + block.count("\n", 0, match.start()), language, match[0])
