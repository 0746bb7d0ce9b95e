"""No example in the README or docs/ goes without a test, and no link leads nowhere."""

import argparse
import re
import runpy
import shlex
import sys
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from support.manual.blocks import PAGES, examples_in, examples_of
from support.manual.elsewhere import ELSEWHERE, is_elsewhere
from support.profiler import EBPFPROF
from support.tools import REPOSITORY, run

pytestmark = pytest.mark.reference

EXAMPLES = {page: examples_of(page) for page in PAGES}
TESTS = REPOSITORY / "tests"


def commands(part, language="sh"):
    everything = (example for examples in EXAMPLES.values() for example in examples)
    return sorted({e.text for e in everything if e.language == language and part in e.text})


def anchors_in(path):
    """As GitHub makes them."""
    tokens = MarkdownIt().parse(path.read_text())
    titles = (title.content for tag, title in pairwise(tokens) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)(.*?)\)", (REPOSITORY / page).read_text())
    assert [link for link in links if not leads_somewhere(link, REPOSITORY / page)] == []


def test_the_readme_lists_every_page_and_the_source_names_no_other():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
    folders = ("ebpfprof", "bpf", "arch", "benchmarks", "deploy", "scripts", "vagrant")
    named = run("grep", "-rIoh", r"docs/[a-z/-]*\.md", *folders, cwd=REPOSITORY)
    assert set(named.split()) <= set(PAGES)


def test_blocks_of_every_form_are_found():
    markdown = (
        "```sh\n# why\na \\\n  b\nc\n```\n\n    d\n\n- item\n  ~~~lua\n  e\n  ~~~\n\n"
        "```text\noutput\n```\n\n    a ──► b\n\nand\n\n    ebpfprof top [OPTION]...\n"
    )
    assert list(examples_in(markdown)) == [
        (3, "sh", "a \\\n  b"),
        (5, "sh", "c"),
        (8, "sh", "d"),
        (12, "lua", "e\n"),
        (23, "synopsis", "ebpfprof top [OPTION]..."),
    ]
    with pytest.raises(AssertionError, match="marked as text"):
        list(examples_in("```text\n$ ebpfprof top\n```"))


def test_every_page_with_examples_is_followed():
    """`follow` sees to it that the page's test then runs them all."""
    sources = "".join(path.read_text() for path in TESTS.glob("*/test_*examples.py"))
    followed = re.findall(r'\bfollow\("(.*?)"\)', sources)
    assert [
        f"{page}:{example.line}: {example.text}"
        for page, examples in EXAMPLES.items()
        for example in examples
        if page not in followed and example.language != "synopsis" and not is_elsewhere(example)
    ] == [], "run these in tests/live/test_examples.py, or mark what is no example as ```text"


@pytest.mark.parametrize(("start", "test"), ELSEWHERE.items())
def test_exceptions_are_still_needed_and_their_tests_exist(start, test):
    pages = {page for page in PAGES for each in EXAMPLES[page] if re.match(start, each.text)}
    assert pages
    if test:
        assert any(f"\ndef {test}(" in path.read_text() for path in TESTS.glob("*/test_*.py"))
    else:
        assert all("never been run" in (REPOSITORY / page).read_text() for page in pages)


@pytest.mark.parametrize("synopsis", commands("", "synopsis"))
def test_synopses_name_real_options(synopsis):
    program, command = re.match(r"(\S+) \[?([a-z]*)", synopsis).groups()
    words = (EBPFPROF, command) if program == "ebpfprof" else (REPOSITORY / program,)
    option = re.compile(r"--[a-z][a-z-]*")
    assert set(option.findall(synopsis)) <= set(option.findall(run(*words, "--help")))


@pytest.mark.parametrize("command", commands("scripts/test"))
def test_the_test_script_takes_its_options(command):
    options = shlex.split(command.partition("scripts/test")[2], comments=True)
    assert f"\n{''.join(options) or chr(34) * 2}) " in (REPOSITORY / "scripts/test").read_text()


@pytest.mark.parametrize("command", commands("python benchmarks/"))
def test_benchmarks_take_their_arguments(command, monkeypatch):
    """Each is loaded, and one that has options is run until it has read them."""
    words = shlex.split(command.partition("python ")[2], comments=True)
    path, parse = REPOSITORY / words[0], argparse.ArgumentParser.parse_known_args
    if len(words) == 1:
        assert '\nif __name__ == "__main__":' in path.read_text()
        runpy.run_path(str(path))
        return

    def parse_and_leave(*arguments):
        sys.exit(f"left over: {parse(*arguments)[1]}")

    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_leave)
    with pytest.raises(SystemExit, match=r"left over: \[\]"):
        runpy.run_path(str(path), run_name="__main__")
