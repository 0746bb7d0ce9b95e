"""The agent's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ebpfprof.agent.outlets import Outlets
from ebpfprof.agent.status import Status

_Rows = dict[tuple[str, ...], float]


class Metrics(Collector):
    def __init__(self, status: Status, outlets: Outlets) -> None:
        self._status = status
        self._outlets = outlets
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_sampling()
        yield from self._of_outlets()

    def _of_sampling(self) -> Iterator[Metric]:
        status, kinds = self._status, self._status.tallies.items()
        yield _gauge("sampling", "Whether samples are being taken.", not status.trouble())
        yield _gauge("frequency_hertz", "The rate that the CPU budget allows.", status.hertz)
        yield _counter("cache_sheddings", "Times over the memory budget.", status.sheddings)
        yield _counter(
            "failed_reloads", "Reloads that kept the old settings.", status.failed_reloads
        )
        yield _counter("windows", "Windows cut.", {(k,): t.windows for k, t in kinds}, "kind")
        samples: _Rows = {(k,): t.outcomes.total() for k, t in kinds}
        yield _counter("samples", "Samples unwound.", samples, "kind")
        outcomes: _Rows = {(k, name): n for k, t in kinds for name, n in t.outcomes.items()}
        yield _counter("stacks", "Samples by how their walk ended.", outcomes, "kind", "unwind")
        losses: _Rows = {
            (kind, what): count
            for kind, t in kinds
            for what, count in (
                ("samples", t.lost_samples),
                ("events", t.lost_events),
                ("records", t.lost_records),
                ("throttles", t.throttled),
            )
        }
        yield _counter("lost", "What the kernel could not deliver.", losses, "kind", "what")

    def _of_outlets(self) -> Iterator[Metric]:
        if store := self._outlets.store:
            written, failed, size = store.counts()
            windows: _Rows = {("written",): written, ("failed",): failed}
            yield _counter("store_windows", "Windows by their fate.", windows, "result")
            yield _gauge("store_bytes", "The store's size.", size)
        pushed = {name: pusher.counts() for name, pusher in self._outlets.pushers.items()}
        parcels: _Rows = {
            (name, fate): getattr(counts, fate)
            for name, counts in pushed.items()
            for fate in ("sent", "retried", "rejected", "dropped")
        }
        yield _counter("push_parcels", "Requests by their fate.", parcels, "destination", "result")
        queued: _Rows = {(name,): counts.queued for name, counts in pushed.items()}
        yield _gauge("push_queue_parcels", "Requests that wait.", queued, "destination")
        sizes: _Rows = {(name,): counts.queued_bytes for name, counts in pushed.items()}
        yield _gauge("push_queue_bytes", "Their size.", sizes, "destination")


def _counter(name: str, meaning: str, rows: _Rows | float, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"ebpfprof_{name}", meaning, labels=labels), rows)


def _gauge(name: str, meaning: str, rows: _Rows | float, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"ebpfprof_{name}", meaning, labels=labels), rows)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, rows: _Rows | float) -> Metric:
    for labels, value in (rows if isinstance(rows, dict) else {(): rows}).items():
        family.add_metric(labels, value)
    return family
