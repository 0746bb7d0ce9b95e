"""Labels from the cgroup paths of systemd and of container runtimes."""

import pytest

from ebpfprof.capture.tracking.cgroups import primary_cgroup
from ebpfprof.linux.cgroup_mounts import CgroupMount
from ebpfprof.process.containers import owner_labels

ID, OTHER = "9f" * 32, "1b" * 32
UID = "2c48913c-b29f-11e7-9350-020968147796"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
PODS = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
USER = "/user.slice/user-1000.slice/user@1000.service"


@pytest.mark.parametrize(
    ("cgroup", "unit", "container", "pod"),
    [
        ("/", "", "", ""),
        ("/system.slice", "", "", ""),
        ("/system.slice/nginx.service", "nginx.service", "", ""),
        ("/system.slice/systemd-udevd.service/udev", "systemd-udevd.service", "", ""),
        (f"{USER}/app.slice/dbus.service", "dbus.service", "", ""),
        (f"/docker/{ID}", "", ID, ""),
        (f"/system.slice/docker-{ID}.scope", f"docker-{ID}.scope", ID, ""),
        (f"/../docker-{ID}.scope", f"docker-{ID}.scope", ID, ""),
        (f"/docker/{OTHER}/docker/{ID}", "", ID, ""),
        (f"/default/{ID}", "", ID, ""),
        (f"/kubepods/besteffort/pod{UID}/{ID}", "", ID, UID),
        (f"/kubepods/pod{'ab' * 16}/crio-{ID}", "", ID, "ab" * 16),
        (f"{PODS}/cri-containerd-{ID}.scope", f"cri-containerd-{ID}.scope", ID, UID),
        (f"{PODS}/crio-{ID}.scope/container", f"crio-{ID}.scope", ID, UID),
        (f"{PODS}/crio-conmon-{ID}.scope", f"crio-conmon-{ID}.scope", "", UID),
        (
            f"/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
            "containerd.service",
            ID,
            UID,
        ),
        (f"{USER}/user.slice/libpod-{ID}.scope/container", f"libpod-{ID}.scope", ID, ""),
        (f"/libpod_parent/libpod-{ID}", "", ID, ""),
        (f"/machine.slice/libpod-conmon-{ID}.scope", f"libpod-conmon-{ID}.scope", "", ""),
        (f"/jobs/{ID}00", "", "", ""),
    ],
)
def test_unit_container_and_pod(cgroup, unit, container, pod):
    assert owner_labels(cgroup) == {"systemd_unit": unit, "container_id": container, "pod_uid": pod}


def test_the_most_specific_hierarchy_is_chosen():
    paths = {"memory": "/batch", "cpu": "/", "": "/"}
    assert primary_cgroup(paths) == "/batch"
    assert primary_cgroup(paths | {"": "/a.service"}) == "/a.service"
    assert primary_cgroup(paths | {"": "/a.service", "pids": f"/docker/{ID}"}) == f"/docker/{ID}"


def test_a_mount_of_part_of_a_hierarchy():
    mount = CgroupMount(0, "/docker/a", "/sys/fs/cgroup", True)
    assert [mount.folder_of(path) for path in ("/docker/a", "/docker/a/b", "/docker/ab")] == [
        "/sys/fs/cgroup",
        "/sys/fs/cgroup/b",
        None,
    ]
    assert mount.cgroup_at("/sys/fs/cgroup/b") == "/docker/a/b"
