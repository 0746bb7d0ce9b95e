"""Real ClickHouse servers on loopback: Debian's, unpacked so that no service is installed."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
import urllib.error
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from support.profiler import wait_until
from support.servers import WITHOUT_PROXY
from support.tools import skip_without, tool

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ebpfprof-tests"
CONFIG = """<yandex>
  <logger><level>warning</level><log>{folder}/log</log></logger>
  <listen_host>{host}</listen_host>
  <http_port>{http_port}</http_port> <tcp_port>{tcp_port}</tcp_port>
  <path>{folder}/data/</path> <tmp_path>{folder}/tmp/</tmp_path>
  <timezone>Pacific/Kiritimati</timezone>
  <mark_cache_size>67108864</mark_cache_size>
  <remote_servers>
    <pair>{shards}</pair>
    <mirrored><shard>{replicas}</shard></mirrored>
  </remote_servers>
  <profiles><default>
    <max_threads>2</max_threads> <max_memory_usage>2000000000</max_memory_usage>
    <background_pool_size>2</background_pool_size>
    <background_schedule_pool_size>1</background_schedule_pool_size>
    <connect_timeout_with_failover_ms>30000</connect_timeout_with_failover_ms>
    <!-- The worst that a user could have chosen. -->
    <skip_unavailable_shards>1</skip_unavailable_shards>
  </default><reader><readonly>2</readonly></reader></profiles>
  <users><default>
    <password/> <networks><ip>127.0.0.0/8</ip></networks>
    <profile>default</profile> <quota>default</quota>
  </default><reader>
    <password>sesame</password> <networks><ip>127.0.0.0/8</ip></networks>
    <profile>reader</profile> <quota>default</quota>
  </reader></users>
  <quotas><default/></quotas>
</yandex>"""


def server_program():
    """Its libraries come from the package clickhouse-common, which starts nothing."""
    program = CACHE / "clickhouse-server"
    if not list(Path("/usr/lib").glob("*/libclickhouse.so.*")):
        skip_without("clickhouse-common")
    if not program.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            script = f"{tool('apt-get')} download clickhouse-server && dpkg-deb -x *.deb ."
            if subprocess.run(script, shell=True, cwd=folder, check=False).returncode:
                skip_without("the package clickhouse-server; try apt-get update")
            shutil.move(f"{folder}/usr/sbin/clickhouse-server", program)
    return program


def free_ports(count, hosts):
    """Below those that the kernel hands out, so that each stays free while its server is down."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError):
            for host in hosts:
                socket.create_server((host, port)).close()
            ports.add(port)
    return ports


class Node:
    def __init__(self, folder, host, http_port, tcp_port):
        self.folder, self.host, self.http_port, self.tcp_port = folder, host, http_port, tcp_port
        self.address = f"{host}:{http_port}"
        self.process = None

    def configure(self, nodes):
        replicas = [
            f"<replica><host>{node.host}</host><port>{node.tcp_port}</port></replica>"
            for node in nodes
        ]
        shards = "".join(f"<shard>{replica}</shard>" for replica in replicas)
        self.folder.mkdir(parents=True)
        config = CONFIG.format(**vars(self), shards=shards, replicas="".join(replicas))
        (self.folder / "config.xml").write_text(config)

    def launch(self):
        command = [server_program(), f"--config-file={self.folder}/config.xml"]
        with (self.folder / "output").open("a") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "output").read_text()
        with suppress(OSError):
            socket.create_connection((self.host, self.tcp_port)).close()
            return self.sql("SELECT 1") == "1"
        return False

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.launch()
            wait_until(self.is_ready)

    def url(self, database):
        return f"clickhouse://{self.address}/{database}"

    def sql(self, statement):
        try:
            with WITHOUT_PROXY.open(f"http://{self.address}/", statement.encode()) as reply:
                return reply.read().decode().strip()
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None


@contextmanager
def cluster(folder, size=2):
    """The shards of the cluster `pair`. As in a real one, they differ in host, not HTTP port."""
    hosts = [f"127.0.0.{number + 1}" for number in range(size)]
    http_port, *tcp_ports = free_ports(size + 1, hosts)
    nodes = [
        Node(folder / host, host, http_port, tcp_port)
        for host, tcp_port in zip(hosts, tcp_ports, strict=True)
    ]
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.kill)
            node.configure(nodes)
            node.launch()
        for node in nodes:
            wait_until(node.is_ready)
        yield nodes
