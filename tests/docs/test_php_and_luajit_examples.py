"""Runs the examples of the pages about PHP and LuaJIT."""

import pytest

pytestmark = pytest.mark.live


def test_php(open_page):
    page = open_page("docs/how-to/php.md")
    page.example("digest", "samples in")
    page.example("report", r"array_map(.*\n)+.*digest(.*\n)+.*sha1")


def test_luajit(open_page):
    page = open_page("docs/how-to/luajit.md")
    page.example("mask", "samples in")
    page.example("report", r"main chunk(.*\n)+.*mask \(\(command line\):1\)(.*\n)+.*string\.gsub")
