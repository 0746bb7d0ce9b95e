from contextlib import ExitStack

import pytest

from support.manual.page import Page


@pytest.fixture
def open_page(request, tmp_path, build):
    """open_page(PAGE) returns a sandbox for the page's examples. The test must run all of them."""
    pages, earlier_failures = [], request.session.testsfailed
    with ExitStack() as stack:

        def open_page(name):
            pages.append(stack.enter_context(Page(name, tmp_path / "host", build)))
            pages[-1].open()
            return pages[-1]

        yield open_page
    if request.session.testsfailed == earlier_failures:
        assert not [example for page in pages for example in page.remaining], "these were not run"
