"""Memory follows the file that is read, not the limit on its size."""

import gzip

import pytest

from support.profiler import EBPFPROF
from support.reports import save
from support.tools import run
from support.windows import NOON, store, window


def limited(*arguments, **options):
    return run("sh", "-c", 'ulimit -v 400000; exec "$@"', "sh", EBPFPROF, *arguments, **options)


@pytest.mark.parametrize("source", ["-", "plain", "packed", "pprof"])
def test_report(tmp_path, source):
    (tmp_path / "plain").write_text("main;work 1\n")
    (tmp_path / "packed").write_bytes(gzip.compress(b"main;work 1\n"))
    save(tmp_path / "pprof", window(NOON).profile)
    assert "work" in limited("report", source, "--source=work", cwd=tmp_path, input="work 1\n")


def test_query(tmp_path):
    store(tmp_path, [window(NOON)])
    assert "work" in limited("query", "--store", tmp_path, "--since", "2026-01-01T12:00Z")
