"""Frames in modules that are loaded and unloaded during a recording, or between windows."""

import shutil
from collections import defaultdict

from guests.machines import PROGRAMS, settings_of, vagrant_run

from support.profiles import Recorded
from support.tools import run, tool

GUEST = "x86_64"
MODULES = ("early", "brief", "passing", "staying")
FLAGS = ("-c", "-O1", "-mcmodel=kernel", "-fno-pic", "-mno-red-zone", "-fno-stack-protector")
SCRIPT = """insmod early.ko
ebpfprof agent --store /tmp/store --interval 2s --cpu-budget 200% -- \\
    ebpfprof -F 19 -o recording.pb.gz -- sh modules.sh
cp -r /tmp/store .
"""


def leaves_by_process(paths):
    leaves = defaultdict(set)
    for path in paths:
        for stack in Recorded(path).stacks:
            leaves[stack.labels["comm"]].update(stack.kernel[-1:])
    return leaves


def test_a_frame_in_a_module_has_its_name_or_none(tmp_path):
    tool(settings_of(GUEST)["qemu"])
    for name in MODULES:
        output = tmp_path / f"{name}.ko"
        run("gcc", *FLAGS, f"-DNAME={name}", PROGRAMS / "module.c", "-o", output)
    shutil.copy(PROGRAMS / "modules.sh", tmp_path)
    done = vagrant_run(GUEST, "--share", tmp_path, "--", "sh", "-ec", SCRIPT, text=True)
    assert done.returncode == 0, done.stderr
    addresses = [line.split()[5] for line in (tmp_path / "modules").read_text().splitlines()]
    assert len(set(addresses)) < len(addresses) == len(MODULES)

    for paths in ([tmp_path / "recording.pb.gz"], tmp_path.glob("store/cpu/*.pb.gz")):
        leaves = leaves_by_process(paths)
        for name in MODULES:
            assert {leaf for leaf in leaves[name] if leaf.endswith("_spins")} <= {f"{name}_spins"}
        assert leaves["early"] & {"early_spins", "[kernel]"}
        assert "passing_spins" in leaves["passing"]
        assert "staying_spins" in leaves["staying"]
