"""Checks the manual against the code, and checks that each example has a test."""

import argparse
import ast
import re
import runpy
import shlex
import sys
from functools import cache
from itertools import pairwise

import pytest
from guests.machines import JOBS, MACHINES
from markdown_it import MarkdownIt

from ebpfprof.cli import commands
from ebpfprof.profile.reasons import MEANINGS

from support.manual.examples import PAGES, TESTED_ELSEWHERE, examples_in, examples_of
from support.tools import REPOSITORY, run

EXAMPLES = {page: examples_of(page) for page in PAGES}
TESTS = REPOSITORY / "tests"
SOURCE_FOLDERS = (
    "arch",
    "benchmarks",
    "bpf",
    "build_support",
    "deploy",
    "ebpfprof",
    "scripts",
    "tests",
    "vagrant",
)


def read(page):
    return (REPOSITORY / page).read_text()


def examples_with(part, language="sh"):
    everything = (example for examples in EXAMPLES.values() for example in examples)
    return sorted({e.text for e in everything if e.language == language and part in e.text})


def first_column(page, heading):
    """Returns the code spans in the first column of the tables under a second-level heading."""
    section = read(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"`(.+?)`", "".join(re.findall(r"(?m)^\| .*? \|", section)))


@cache
def anchors_in(path):
    """Returns the anchors that GitHub makes of the headings."""
    tokens = MarkdownIt().parse(path.read_text())
    titles = (title.content for tag, title in pairwise(tokens) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_valid_link(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_have_targets(page):
    links = re.findall(r"\]\((?!https?:)(.*?)\)", read(page))
    assert [link for link in links if not is_valid_link(link, REPOSITORY / page)] == []


@pytest.mark.parametrize("page", PAGES)
def test_named_source_files_exist(page):
    """A path with NAME in it is a file that the reader creates."""
    paths = re.findall(rf"`((?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*)[`: ]", read(page))
    assert [path for path in paths if "NAME" not in path and not (REPOSITORY / path).exists()] == []


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in read("README.md")] == []


def test_the_source_refers_only_to_existing_pages():
    pattern = r"(docs/[a-z/-]+|CONTRIBUTING)\.md(#[a-z-]+)?"
    links = set(run("grep", "-rIohE", pattern, *SOURCE_FOLDERS, cwd=REPOSITORY).split())
    assert [link for link in links if not is_valid_link(link, REPOSITORY / "README.md")] == []


def test_the_reference_of_options_is_up_to_date():
    rendered = runpy.run_path(str(REPOSITORY / "docs/make_options.py"))["render"]()
    assert read("docs/options.md") == rendered, "run: python docs/make_options.py"
    for name in commands.COMMANDS:
        help_text = commands.load(name).parser().format_help()
        assert all(
            flag in rendered for flag in re.findall(r"(?m)^  (?:-\w.*?, )?(--\S+)", help_text)
        )


def test_troubleshooting_lists_every_reason_once():
    assert sorted(first_column("docs/troubleshooting.md", "Incomplete stacks")) == sorted(MEANINGS)


def test_troubleshooting_quotes_real_messages():
    literals = "\n".join(
        node.value
        for path in REPOSITORY.glob("ebpfprof/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = first_column("docs/troubleshooting.md", "Error messages")
    assert quoted
    assert [message for message in quoted if message not in literals] == []


@pytest.mark.parametrize("guest", MACHINES)
def test_the_support_matrix_agrees_with_the_guest_tests(guest):
    def status(job):
        by_default, with_full = JOBS[job]
        return "default" if guest in by_default else "full" if guest in with_full else "**not run**"

    linux = MACHINES[guest][1].rstrip(".")
    statuses = map(status, ("libbpf", "raw", "waits", "trace", "heap", "bcc"))
    assert f"| guest `{guest}` | {linux} | {' | '.join(statuses)} |" in read("docs/support.md")


def test_the_support_matrix_lists_the_vagrantfile_as_not_run():
    assert re.search(r"Vagrantfile` \| \*\*not run", read("docs/support.md"))


def test_examples_are_found_in_blocks_of_every_form():
    markdown = (
        "```sh\n# why\na \\\n  b\nc\n```\n\n    d\n\n- item\n  ~~~lua\n  e\n  ~~~\n\n"
        "```text\noutput\nebpfprof top [OPTION]...\n```\n\n    a ──► b\n"
    )
    assert list(examples_in(markdown)) == [
        (3, "sh", "a \\\n  b"),
        (5, "sh", "c"),
        (8, "sh", "d"),
        (12, "lua", "e\n"),
        (17, "synopsis", "ebpfprof top [OPTION]..."),
    ]
    with pytest.raises(AssertionError, match="marked as text"):
        list(examples_in("```text\n$ ebpfprof top\n```"))


def test_every_page_with_examples_has_a_test():
    """The `open_page` fixture then checks that the test runs all of them."""
    sources = "".join(path.read_text() for path in TESTS.glob("docs/test_*.py"))
    tested = re.findall(r'\bopen_page\("(.*?)"', sources)
    assert [
        f"{page}:{example.line}: {example.text}"
        for page, examples in EXAMPLES.items()
        for example in examples
        if page not in tested and example.is_runnable
    ] == [], "run these in tests/docs/test_examples.py, or mark a block of output as ```text"


@pytest.mark.parametrize(("start", "test"), TESTED_ELSEWHERE.items())
def test_each_exception_is_needed_and_its_test_exists(start, test):
    assert any(re.match(start, command) for command in examples_with(""))
    assert any(f"\ndef {test}(" in path.read_text() for path in TESTS.glob("**/test_*.py"))


@pytest.mark.parametrize("synopsis", examples_with("", "synopsis"))
def test_synopses_name_real_options(synopsis):
    program, command = re.match(r"(\S+) \[?([a-z]*)", synopsis).groups()
    if program == "ebpfprof":
        help_text = commands.load(command).parser().format_help()
    else:
        help_text = run(REPOSITORY / program, "--help")
    option = re.compile(r"--[a-z][a-z-]*")
    assert set(option.findall(synopsis)) <= set(option.findall(help_text))


@pytest.mark.parametrize("command", examples_with("scripts/"))
def test_scripts_accept_their_options(command):
    script, *options = shlex.split(command.removeprefix("sudo "), comments=True)
    source = read(script)
    assert [option for option in options if f"{option})" not in source] == []


@pytest.mark.reference
@pytest.mark.parametrize("command", examples_with("python benchmarks/"))
def test_benchmarks_accept_their_arguments(command, monkeypatch):
    """Each benchmark is imported. One that is given options runs until it has parsed them."""
    words = shlex.split(command.partition("python ")[2], comments=True)
    path, parse = REPOSITORY / words[0], argparse.ArgumentParser.parse_known_args
    if len(words) == 1:
        assert '\nif __name__ == "__main__":' in path.read_text()
        runpy.run_path(str(path))
        return

    def parse_and_exit(*arguments):
        sys.exit(f"left over: {parse(*arguments)[1]}")

    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_exit)
    with pytest.raises(SystemExit, match=r"left over: \[\]"):
        runpy.run_path(str(path), run_name="__main__")
