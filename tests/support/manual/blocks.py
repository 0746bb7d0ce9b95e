"""Finds the examples. A block is one unless it shows plainly that it is something else."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

from support.tools import REPOSITORY

PAGES = [
    str(path.relative_to(REPOSITORY))
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
]
_DRAWN = re.compile("[─│►\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}]")
_SYNOPSIS = re.compile(r"(ebpfprof|vagrant/run) .*(\[[A-Z]+\]\.\.\.|\b(BINARY|GUEST)\b)")


class Example(NamedTuple):
    line: int
    language: str  # or "synopsis", for a command's grammar
    text: str  # one command, or a whole block in another language


def examples_in(markdown):
    for token in MarkdownIt().parse(markdown):
        if token.type not in ("fence", "code_block"):
            continue
        language, first = token.info.strip(), token.map[0] + 1 + (token.type == "fence")
        if language == "text" or (not language and _DRAWN.search(token.content)):
            assert not re.search(r"(?m)^ *(\$|sudo) ", token.content), "a command, marked as text"
        elif language in ("", "sh", "bash"):
            yield from _commands(token.content, first)
        else:
            yield Example(first, language, token.content)


def examples_of(page):
    return list(examples_in((REPOSITORY / page).read_text()))


def _commands(script, first):
    for found in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", script):
        language = "synopsis" if _SYNOPSIS.match(found[0]) else "sh"
        yield Example(first + script.count("\n", 0, found.start()), language, found[0])
