"""The shipped unit under real systemd, and the DaemonSet's container under real podman."""

import json
import os
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from support.profiler import EBPFPROF, wait_until
from support.profiles import Recorded
from support.runtimes import conda
from support.systemd_host import SystemdHost, installed_folders, make_root
from support.tools import REPOSITORY, compile_program, run

pytestmark = pytest.mark.live

DEPLOY = REPOSITORY / "deploy"
STORE = "/var/lib/ebpfprof"
BRISK = {"FREQUENCY": 499, "INTERVAL": "1s", "CPU_BUDGET": "200%", "INLINE": "true"}
WORK = {
    "jit": "echo | /tmp/compiler map",
    "stripped": "/tmp/chain",
    "brief": "seq 100 | xargs -n1 /tmp/brief",
}
CAP_SYS_RESOURCE = 24


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """They run from /tmp, which a service with PrivateTmp would not see."""
    folder = tmp_path_factory.mktemp("programs")
    compile_program("jit/compiler.c", folder / "compiler")
    compile_program("brief.c", folder / "brief", "-DNAME=in_brief", "-DMILLISECONDS=3")
    # A section that is too large to inflate in memory, and does not shrink suspiciously well.
    (folder / "noise").write_bytes(os.urandom(1 << 20))
    padding = f'.section .debug_abbrev\n.incbin "{folder}/noise"\n.fill {65 << 20}\n'
    (folder / "padding.s").write_text(padding)
    flags = (
        "-g",
        "-Wa,--noexecstack",
        f"-Wl,--build-id=0x{'ab' * 20},--compress-debug-sections=zlib",
    )
    compile_program("chain.c", folder / "chain.debug", folder / "padding.s", *flags)
    run("strip", "-o", folder / "chain", folder / "chain.debug")
    return folder


@pytest.fixture
def host(tmp_path, programs):
    host = SystemdHost(tmp_path / "root")
    for name in ("compiler", "brief", "chain"):
        shutil.copy(programs / name, host.root / "tmp")
    (debug := host.root / "debug/.build-id/ab").mkdir(parents=True)
    shutil.copy(programs / "chain.debug", debug / f"{'ab' * 19}.debug")
    for name, script in WORK.items():
        host.configure(name, "Type=oneshot", "User=shop", f"ExecStart=sh -c '{script}'")
    return host


def assignments(variables):
    return [f"EBPFPROF_{name}={value}" for name, value in variables.items()]


def as_root(host, arguments, variables):
    command = shlex.join(["env", *assignments(variables), EBPFPROF, *arguments])
    host.configure("ebpfprof", f"ExecStart={command.replace('%', '%%')}")
    return ()


def as_unit(host, arguments, variables):
    """The shipped files, with only the log and some variables added."""
    host.put("/etc/systemd/system/ebpfprof.service", (DEPLOY / "ebpfprof.service").read_text())
    host.put("/etc/ebpfprof.toml", (DEPLOY / "ebpfprof.toml").read_text())
    (host.root / "opt/ebpfprof/bin").mkdir(parents=True)
    (host.root / "opt/ebpfprof/bin/ebpfprof").symlink_to(EBPFPROF)
    lines = [f"Environment={each.replace('%', '%%')}" for each in assignments(variables)]
    if arguments[0] != "agent":
        lines += ["ExecStart=", f"ExecStart={shlex.join([EBPFPROF, *arguments])}", "Restart=no"]
    host.configure("ebpfprof", *lines)
    return ()


def podman_options(pod, host):
    """What a kubelet would ask of the runtime."""
    [container] = pod["containers"]
    security = container["securityContext"]
    assert security["seccompProfile"] == {"type": "RuntimeDefault"}
    assert (pod["hostPID"], security["readOnlyRootFilesystem"]) == (True, True)
    assert (security["allowPrivilegeEscalation"], security["runAsUser"]) == (False, 0)
    added = set(security["capabilities"]["add"])
    bounds = Path("/proc/self/status").read_text().partition("CapBnd:")[2].split()[0]
    if not int(bounds, 16) >> CAP_SYS_RESOURCE & 1:  # then it is not ours to give
        added.discard("SYS_RESOURCE")
    yield from ("--pid=host", "--read-only", "--read-only-tmpfs=false", "--cgroupns=private")
    yield from ("--security-opt=no-new-privileges", "--security-opt=apparmor=unconfined")
    yield from ("--cap-drop=all", f"--cap-add={','.join(sorted(added))}")
    yield from (
        f"--env={each['name']}={each['value']}" for each in container["env"] if "value" in each
    )
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        path = volumes[mount["name"]].get("hostPath", {}).get("path", f"/empty/{mount['name']}")
        (host.root / path[1:]).mkdir(parents=True, exist_ok=True)
        yield f"--volume={path}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"


def as_daemon_set(host, arguments, variables):
    """This host's install stands in for the image."""
    podman = conda("podman", "runc")
    _, daemon_set = yaml.safe_load_all((DEPLOY / "daemonset.yaml").read_text())
    make_root(host.root / "image")
    host.put(
        "/etc/containers.conf",
        "[containers]\npids_limit = 0\ndefault_sysctls = []\n"
        '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n',
    )
    command = [
        *(f"{podman}/bin/podman", "--storage-driver=vfs", "run", "--network=none"),
        *("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096", "--log-driver=none"),
        *podman_options(daemon_set["spec"]["template"]["spec"], host),
        *(f"--env={each}" for each in assignments(variables)),
        *(f"--volume={folder}:{folder}:ro" for folder in installed_folders()),
        *("--mount=type=tmpfs,dst=/usr/lib/debug,ro,notmpcopyup", "--rootfs", "/image"),
        *(EBPFPROF, *arguments),
    ]
    start = f"ExecStart={shlex.join(command).replace('%', '%%')}"
    environment = f"Environment=PATH={podman}/bin:/usr/bin CONTAINERS_CONF=/etc/containers.conf"
    host.configure("ebpfprof", start, environment, "KillMode=mixed")
    return (podman,)


def profile_of(host, service):
    output, store = host.root.parent / f"{service}.pb.gz", host.root / STORE[1:]
    run(EBPFPROF, "query", "--store", store, "--label", f"service={service}", "-o", output)
    return Recorded(output)


def has_ended(host):
    return host.property_of("ebpfprof", "SubState") != "running"


def await_log(host, text):
    wait_until(lambda: text in host.log("ebpfprof") or has_ended(host), interval_s=0.1)
    assert text in host.log("ebpfprof")


@pytest.mark.parametrize(
    ("deploy", "loader"),
    [
        (as_root, "libbpf"),
        (as_unit, "libbpf"),
        (as_unit, "bcc"),
        (as_daemon_set, "libbpf"),
        (as_daemon_set, "bcc"),
    ],
)
def test_the_agent_names_all_that_root_does(host, deploy, loader):
    folders = deploy(host, ("agent", "--all", "--store", STORE), BRISK | {"LOADER": loader})
    with host.booted(installed_folders(*folders)):
        host.systemctl("start", "ebpfprof")
        await_log(host, "Sampling ")
        host.systemctl("start", *WORK)
        host.systemctl("stop", "ebpfprof")
        assert host.property_of("ebpfprof", "Result") == "success", host.log("ebpfprof")
    assert "Stopped." in host.log("ebpfprof")
    assert "ERROR" not in host.log("ebpfprof")

    in_jit = profile_of(host, "jit").ending_in("in_second")
    assert in_jit
    assert all("second" in stack.user for stack in in_jit)

    stripped = profile_of(host, "stripped")
    in_leaf = stripped.ending_in("leaf")
    assert {stack.user[-4:] for stack in in_leaf} == {("main", "outer", "middle", "leaf")}
    leaves = {stripped.source(stack)[-1] for stack in in_leaf}
    assert {(Path(leaf.file).name, leaf.line) for leaf in leaves} == {("chain.c", 4)}

    brief, whole = profile_of(host, "brief"), Counter()
    for stack in brief.stacks:
        if "/tmp/brief" in map(brief.file_of, stack.locations[:1]):
            whole[stack.user[:1] == ("_start",)] += stack.samples
    assert brief.samples("in_brief") > 50
    assert whole[False] <= whole[True] / 50


def test_the_unit_serves_and_reloads_with_no_call_that_its_filter_refuses(host):
    as_unit(host, ("agent",), BRISK | {"OFFCPU": "true"})
    # Without an error number, systemd's filter kills.
    host.put("/etc/systemd/system/ebpfprof.service.d/z.conf", "[Service]\nSystemCallErrorNumber=\n")
    fetch = "import urllib.request as u; u.urlopen('http://127.0.0.1:7070/debug/pprof/profile?seconds=1')"
    with host.booted(installed_folders()):
        host.systemctl("start", "ebpfprof")
        await_log(host, "Sampling ")
        host.systemctl("start", "jit")
        fetched = host.run("env", "-i", sys.executable, "-c", fetch)
        assert fetched.returncode == 0, fetched.stderr
        host.systemctl("reload", "ebpfprof")
        await_log(host, "Reloaded")
        host.systemctl("stop", "ebpfprof")
    assert "Stopped." in host.log("ebpfprof")
    assert "WARNING" not in host.log("ebpfprof")


@pytest.mark.parametrize("deploy", [as_unit, as_daemon_set])
def test_the_doctor_finds_nothing_taken_away(host, deploy):
    checks = (
        "system-calls",
        "temporary",
        "waits",
        "kernel-symbols",
        "other-users",
        "deleted-files",
    )
    folders = deploy(host, ("doctor", "--json", *checks), {})
    with host.booted(installed_folders(*folders)):
        host.systemctl("start", "ebpfprof")
        wait_until(lambda: has_ended(host), interval_s=0.1)
    output = host.log("ebpfprof")
    assert json.loads(output[output.index("{") :])["exit_status"] == 0, output
