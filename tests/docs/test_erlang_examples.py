"""The examples on the page about Erlang."""

import pytest

pytestmark = pytest.mark.live


def test_erlang(open_page):
    page = open_page("docs/how-to/erlang.md")
    page.example("lists:sort", "samples in")
    page.example("report", r"process_main(.*\n)+.*lists:")
