"""vagrant/run itself."""

import os

import pytest
from guests.boot import AWKWARD_ARGUMENTS, EVERY_BYTE
from guests.machines import MACHINES, vagrant_run

each_guest = pytest.mark.parametrize("guest", MACHINES)


@each_guest
def test_guest_is_the_machine_it_is_named_for(boot, guest):
    report = boot(guest).report()
    machine, release = MACHINES[guest]
    assert report["machine"] == machine
    assert report["release"].startswith(release)
    assert report["cpus"] == 2
    assert report["interfaces"] == ["lo"]


@each_guest
def test_arguments_output_and_status_pass_through(boot, guest):
    done, report = boot(guest).done, boot(guest).report()
    assert report["arguments"] == AWKWARD_ARGUMENTS
    # pytest would take many minutes to show how so many bytes differ.
    are_intact = (done.stdout, done.stderr) == (EVERY_BYTE, EVERY_BYTE[::-1])
    assert are_intact, (done.stdout[:200], done.stderr[:200])
    assert done.returncode == 42


@each_guest
def test_a_file_that_is_watched_while_it_grows_reaches_the_host_intact(boot, guest):
    assert (boot(guest).share / "watched").read_bytes() == bytes(range(256))


@each_guest
def test_guest_has_capstone_and_bytecode(boot, guest):
    report = boot(guest).report()
    assert report["capstone"] == 5
    assert report["precompiled"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vax", "--", "true"], "unknown guest vax; choose from arm, arm64, "),
        (["arm"], "give a command after --"),
        (["arm", "--share", "/dev/null", "--", "true"], "cannot share /dev/null: not a folder"),
        (
            ["arm64", "--", "true"],
            "qemu-system-aarch64 is missing; install Debian's qemu-system-arm",
        ),
    ],
)
def test_refusal_is_one_line(arguments, message, tmp_path):
    done = vagrant_run(*arguments, env=os.environ | {"PATH": str(tmp_path)}, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith(f"vagrant/run: {message}")
    assert done.stderr.count("\n") == 1
