"""Runs `ebpfprof agent`, and follows its log and its routes."""

import os
import re
import signal
import subprocess
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from support.profiler import EBPFPROF, TIMEOUT_S, wait_until, with_defaults
from support.servers import WITHOUT_PROXY


def with_store(folder):
    """An environment. The tests' own names a store that cannot be made."""
    return os.environ | {"EBPFPROF_STORE": str(folder)}


class RunningAgent:
    """`profiler` ends it with the test. Without `--store` or `--spool`, it stores in its folder."""

    def __init__(self, profiler, *arguments, program=(EBPFPROF,), environment=None):
        self._path = profiler.folder / f"agent-{os.urandom(4).hex()}.log"
        store = "" if "--spool" in arguments else profiler.folder / "store"
        with self._path.open("wb") as log:
            self.process = profiler.spawn(
                *program,
                *("agent", *with_defaults({"--loader": profiler.loader}, arguments)),
                stderr=log,
                stdin=subprocess.DEVNULL,
                env=with_store(store) | (environment or {}),
            )
        self.await_log("Sampling ")
        port = re.search(r"Listening on http://\S+:(\d+)", self.log())
        self.url = port and f"http://127.0.0.1:{port[1]}"

    def log(self):
        return self._path.read_text()

    def await_log(self, text, count=1):
        wait_until(lambda: self.process.poll() is not None or self.log().count(text) >= count)
        assert self.log().count(text) >= count, self.log()

    def get(self, path, **headers):
        try:
            request = urllib.request.Request(self.url + path, headers=headers)
            with WITHOUT_PROXY.open(request, timeout=TIMEOUT_S) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def await_windows(self, count):
        wanted = self.metric("ebpfprof_windows_total", kind="cpu") + count
        wait_until(lambda: self.metric("ebpfprof_windows_total", kind="cpu") >= wanted)

    def stop(self, status=0):
        self.process.send_signal(signal.SIGTERM)
        self.finish(status)

    def finish(self, status=0):
        assert self.process.wait(TIMEOUT_S) == status, self.log()
        assert "Traceback" not in self.log()
