import pytest

from support.reports import Report


@pytest.fixture
def report(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    return Report(capfd)
