"""The agent's labels, its pods and its budgets."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ebpfprof.agent.budgets import CpuBudget, MemoryBudget
from ebpfprof.agent.labels import Labeller, PodNames
from ebpfprof.cli.agent import read_settings

from support.profiler import wait_until


def relabel(labels, *options):
    settings = read_settings(["--all", "--node", "n1", *map(str, options)], {})
    found = Labeller(settings, PodNames(settings.fixed.pods)).relabel(tuple(labels.items()))
    return None if found is None else dict(found)


@pytest.mark.parametrize(
    ("labels", "service"),
    [
        ({"systemd_unit": "nginx.service", "executable": "/bin/sh"}, "nginx"),
        ({"systemd_unit": "session-4.scope", "executable": "/bin/sh"}, "sh"),
        ({"systemd_unit": "user@1000.service", "executable": "/bin/sh"}, "sh"),
        ({"systemd_unit": "containerd.service", "container_id": "c", "executable": "/app"}, "app"),
        ({"comm": "kworker/0:1", "unwind": "kernel-only"}, "kernel"),
        *[
            ({"pod": pod}, "web-front")
            for pod in (
                "web-front-7d4b9c8f6d-x2x7q",
                "web-front-x2x7q",
                "web-front-12",
                "web-front",
            )
        ],
        *[
            ({"pod": f"{name}-7d4b9c8f6d-"[:58] + "x2x7q"}, name[:58])
            for name in ("a" * length for length in (46, 47, 50, 53, 56, 57, 58, 70))
        ],
        ({"pod": "etcd-n1", "pod_uid": "ab" * 16}, "etcd"),
        ({"pod": "etcd-n1", "pod_uid": "0b5e3f52-1f4c-4c57-9d0e-7a1f6a2b9c11"}, "etcd-n1"),
    ],
)
def test_service(labels, service):
    assert relabel(labels)["service"] == service
    assert relabel(labels, "--label", "service=given")["service"] == "given"


def test_rules():
    labels = {"pid": 12, "comm": "redis-server"}
    assert relabel(labels, "--keep", "comm=nginx", "--keep", "pid=12") == {
        "comm": "redis-server",
        "service": "redis-server",
    }
    assert relabel(labels, "--keep", "comm=nginx") is None
    assert relabel(labels, "--keep", "pid=12", "--drop", "service=redis*") is None
    assert relabel(labels, "--drop", "pod=") is None


def test_pods_from_an_api(tmp_path):
    asked = []
    mirror = {"annotations": {"kubernetes.io/config.mirror": "hash"}}
    items = [
        {"metadata": {"uid": "u1", "name": "web-0", "namespace": "shop"}},
        {"metadata": {"uid": "u2", "name": "etcd-n1", "namespace": "kube-system", **mirror}},
    ]

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"items": items}).encode())

    (tmp_path / "token").write_text("s3cret\n")
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        options = {
            "EBPFPROF_POD_API": f"http://127.0.0.1:{server.server_port}",
            "EBPFPROF_POD_API_TOKEN_FILE": str(tmp_path / "token"),
            "EBPFPROF_POD_LOGS": str(tmp_path),
        }
        pods = PodNames(read_settings(["--all", "--node", "n1"], options).fixed.pods)
        with closing(pods):
            wait_until(lambda: pods.labels_of("u1", ""))
    assert pods.labels_of("u1", "") == {"namespace": "shop", "pod": "web-0"}
    assert pods.labels_of("hash", "")["pod"] == "etcd-n1"
    path = "/api/v1/pods?fieldSelector=spec.nodeName%3Dn1&resourceVersion=0"
    assert asked == [(path, "Bearer s3cret")]


def test_cpu_budget_lowers_and_restores_the_rate():
    budget, spent = CpuBudget(0.01, 99), 0
    for _ in range(360):
        spent += (cost := 0.02 + budget.hertz * 0.01)
        budget.spend(cost, 10)
    assert 1 < budget.hertz < 99
    assert spent < 1.1 * 0.01 * 3600
    for _ in range(20):
        budget.spend(0.02, 10)
    assert budget.hertz == 99


def test_a_burst_does_not_lower_the_rate():
    budget = CpuBudget(0.1, 19)
    budget.spend(3, 10)
    assert budget.hertz == 19


def test_dropping_caches_backs_off_if_it_does_not_help():
    budget, sheddings = MemoryBudget(100), 0
    for now in range(0, 3600, 10):
        if budget.should_drop_caches(200, now):
            budget.dropped_caches(200, 150, now)
            sheddings += 1
    assert 5 < sheddings < 12
    assert not budget.should_drop_caches(100, 10_000)
