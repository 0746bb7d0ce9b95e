"""Follows CONTRIBUTING.md in a copy of the checkout, and changes only the places that it names."""

import re
import shutil
import sys

import pytest

from support.manual.sandbox import HOME
from support.profiles import Recorded
from support.tools import REPOSITORY, run

pytestmark = pytest.mark.live


def copy_checkout(page):
    """The sandbox's `ebpfprof` then runs this copy, as an editable install would."""
    for folder in ("arch", "bpf", "build_support", "ebpfprof", "scripts"):
        shutil.copytree(REPOSITORY / folder, page.home / folder)
    shutil.copy(REPOSITORY / "pyproject.toml", page.home)
    page.put_command("ebpfprof", f"env PYTHONPATH={HOME} {sys.executable} -m ebpfprof")


def add_entry(path, table, entry):
    """Makes `entry` the first item of the list, tuple or dict that is assigned to `table`."""
    source = path.read_text()
    start = re.search(rf"(?m)^{table}\b.*? = .", source).end()
    path.write_text(f"{source[:start]}\n{entry}{source[start:]}")


def add_the_runtime(page):
    page.put("ebpfprof/runtimes/toy/__init__.py", "")
    page.put("ebpfprof/runtimes/toy/runtime.py", page.take("class ToyRuntime", "python"))
    registry = page.home / "ebpfprof/runtimes/registry.py"
    add_entry(registry, "DETECTORS", page.take("Detector(", "python") + ",")
    add_entry(page.home / "ebpfprof/profile/model.py", "MANAGED_PATHS", '"[toy]",')


def add_the_mode_and_its_trigger(page):
    mode, trigger = page.take("class ForkMode", "python"), page.take("class ForkTrigger", "python")
    page.put("ebpfprof/modes/forks.py", mode + trigger)
    registry = page.home / "ebpfprof/modes/registry.py"
    add_entry(registry, "MODES", page.take("ModeSpec(", "python"))
    page.put("bpf/forks.c", page.take("on_fork", "c"))
    run(page.home / page.take("scripts/build-bpf"))  # outside the sandbox, for the build's cache


def test_the_examples_extend_ebpfprof(open_page, build):
    page = open_page("CONTRIBUTING.md")
    copy_checkout(page)

    add_the_runtime(page)
    add_the_mode_and_its_trigger(page)

    page.put("toy", build("toy.c", "-rdynamic"))
    page.example("./toy", r"%.* fibonacci +\[toy\]")
    assert not Recorded(page.home / "profile.pb.gz").through("toy_evaluate")

    page.example("--mode forks", r"100.0%  \w*[fF]ork +libc", "100.0% of stacks are complete")
    recorded = Recorded(page.home / "profile.pb.gz")
    assert sum(stack.weight for stack in recorded.through("make_child")) == 2
    page.run("sudo ebpfprof --mode forks --paused -- bash -c 'ls; true'", "never resumed")
