import os
import signal
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.profiler import Profiler  # noqa: E402
from support.reports import Report  # noqa: E402
from support.tools import PROGRAMS, compile_program, run, skip_without  # noqa: E402
from support.tracer import Tracer  # noqa: E402

# Under nohup or in a background job these signals are ignored, and our children would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# An agent that is given no folder must fail rather than write to the host's /var/lib/ebpfprof.
os.environ["EBPFPROF_STORE"] = "/dev/null/store"
# No test may depend on an earlier run, or write to the user's cache.
os.environ["EBPFPROF_CACHE"] = "off"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("live") and os.geteuid():
        skip_without("root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped_in_ci((yield))


def _failed_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips. {report.longrepr[2]}"
    return report


@pytest.fixture(params=["libbpf", pytest.param("bcc", marks=pytest.mark.full)])
def profiler(request, tmp_path):
    with Profiler(tmp_path, request.param) as profiler:
        yield profiler


@pytest.fixture
def tracer(request, tmp_path):
    """Uses libbpf, unless the test is parametrized with `both_loaders`."""
    with Tracer(tmp_path, getattr(request, "param", "libbpf")) as tracer:
        yield tracer


@pytest.fixture
def report(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    return Report(capfd)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """build(SOURCE, *FLAGS) compiles a file of tests/programs, once."""

    @cache
    def compiled(source, *flags, compiler=None):
        output = tmp_path_factory.mktemp("program") / Path(source).stem
        return compile_program(source, output, *flags, compiler=compiler)

    return compiled


@pytest.fixture(scope="session")
def go_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    environment = {"GOCACHE": str(folder / "cache"), "GOPATH": str(folder), "CGO_ENABLED": "0"}
    run("go", "build", "-o", folder / "chain", PROGRAMS / "chain.go", env=environment)
    return folder / "chain"
