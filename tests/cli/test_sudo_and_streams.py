"""`-o -` and --quiet with a launched command, and the owner of files that are made under sudo."""

import os
import pwd
import subprocess

import pytest

from support.profiler import EBPFPROF, TIMEOUT_S, Profiler
from support.tools import tool

pytestmark = pytest.mark.live

USER = pwd.getpwnam("nobody")
BUSY = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"


def test_command_output_stays_out_of_a_piped_profile(tmp_path):
    with Profiler(tmp_path) as profiler:
        options = ("-q", "-F", "999", "--no-inline", "-o", "-", "--format", "folded")
        script = f"echo hello; {BUSY}"
        process = profiler.spawn(
            EBPFPROF, *options, "--", "sh", "-c", script, stderr=subprocess.PIPE
        )
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    assert (process.returncode, stderr, os.listdir(tmp_path)) == (0, b"hello\n", [])
    assert sum(int(line.split()[-1]) for line in stdout.splitlines()) > 5


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    os.chown(tmp_path / "home", USER.pw_uid, USER.pw_gid)
    return tmp_path / "home"


@pytest.fixture
def sudo(tmp_path, home):
    """The real sudo. Its rule is in a mount namespace, so no other process sees it."""
    rules = tmp_path / "sudoers"
    rules.write_text(f"Defaults !fqdn, !syslog, !use_pty\nnobody ALL=(root) NOPASSWD: {EBPFPROF}\n")
    rules.chmod(0o440)
    script = 'mount --bind "$0" /etc/sudoers && exec "$@"'
    as_user = [
        "setpriv",
        "--reuid",
        str(USER.pw_uid),
        "--regid",
        str(USER.pw_gid),
        "--clear-groups",
    ]
    prefix = ["unshare", "--mount", "sh", "-c", script, rules, *as_user, tool("sudo"), "-n"]

    def run(*arguments):
        command = [*prefix, EBPFPROF, *arguments]
        done = subprocess.run(command, cwd=home, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr

    return run


def owners(folder):
    paths = (path for path in folder.rglob("*") if not path.is_symlink())
    return {str(path.relative_to(folder)): path.stat().st_uid for path in paths}


def test_outputs_become_the_users_only_where_they_could_have_made_them(sudo, home):
    (home / "closed").mkdir(mode=0o755)
    (home / "roots.folded").touch()
    (home / "closed/old.folded").touch()
    (home / "link.folded").symlink_to("closed/old.folded")
    (home / "dangling.folded").symlink_to("closed/target.folded")
    outputs = ["new.pb.gz", "closed/new.folded", "roots.folded", "link.folded", "dangling.folded"]
    sudo(*(f"--output={path}" for path in outputs), "--raw=a.raw", "--stats=a.json", "--", "true")
    found = owners(home)
    assert {path for path, uid in found.items() if uid} == {"new.pb.gz", "a.raw", "a.json"}
    assert {"closed/new.folded", "closed/target.folded"} < found.keys()
    raw = (home / "a.raw").stat()
    assert (raw.st_uid, raw.st_gid, raw.st_mode & 0o777) == (USER.pw_uid, USER.pw_gid, 0o600)


def test_new_store_is_the_users(sudo, home):
    sudo("agent", "-F", "999", "--store", "new/store", "--", "sh", "-c", BUSY)
    found = owners(home)
    assert any(path.endswith(".pb.gz") for path in found)
    assert set(found.values()) == {USER.pw_uid}
