"""The files that a launched .NET is asked for neither harm it nor stay."""

import os

import pytest

from support.jits import Dotnet
from support.profiler import EBPFPROF
from support.tools import run

pytestmark = pytest.mark.live

SCRIPT = """
    mount --bind "$0" /mnt; mount -t tmpfs none /srv; cd /srv; mount -t tmpfs -o "$1" none /tmp
    shift; "$@"; ls /tmp
"""


@pytest.mark.parametrize("tmp", ["ro", "size=16k"])
def test_without_room_in_tmp(tmp):
    dotnet = Dotnet("10")
    compiler = dotnet.compiler("unused")[1].relative_to(dotnet.home)
    command = ("/mnt/dotnet", f"/mnt/{compiler}", "-version")
    environment = os.environ | {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    prefix = ("unshare", "--mount", "sh", "-ec", SCRIPT, dotnet.home, "rw,size=9m")
    alone = run(*prefix, *command, env=environment)
    assert run(*prefix[:-1], tmp, EBPFPROF, "--", *command, env=environment) == alone


def test_none_is_asked_for_under_a_limit_on_file_size(tmp_path):
    command = ("sh", "-c", "echo dotnet $DOTNET_PerfMapEnabled")
    assert run(EBPFPROF, "--", *command, cwd=tmp_path) == "dotnet 1\n"
    assert (
        run("prlimit", "--fsize=1000000000", EBPFPROF, "--", *command, cwd=tmp_path) == "dotnet\n"
    )
