"""Runs the examples of the page about Ruby."""

import pytest

pytestmark = pytest.mark.live


def test_ruby(open_page):
    page = open_page("docs/how-to/ruby.md")
    page.example("ERB.new", "samples in")
    page.example("report", r"ERB#initialize(.*\n)+.*ERB::Compiler#compile")
