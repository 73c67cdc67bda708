"""The server's Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from moeedge.language_model import Model
from moeedge.serve.places import Places
from moeedge.serve.worker import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, model: Model, worker: Worker, places: Places) -> None:
        self._scheduler = model.scheduler
        self._worker = worker
        self._places = places
        self.registry = registry = CollectorRegistry()
        self.first_token = Histogram(
            "moeedge_time_to_first_token_seconds",
            "From a request's arrival",
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        running = self._scheduler.running
        finished = self._worker.finished_choices
        traffic = self._scheduler.backend.traffic
        gauges = {
            "tokens_per_second": ("Over the last second", self._worker.tokens_per_second),
            "running_requests": ("Requests with a slot", running),
            "queue_depth": ("Requests waiting for a slot", max(0, self._places.taken - finished - running)),
            "expert_cache_hit_rate": ("Since the start", traffic.hit_rate if traffic else 1),
        }
        counters = {"generated_tokens": ("For all requests", self._worker.generated)}
        if traffic:
            counters |= {f"expert_cache_{k}": ("Of experts", v) for k, v in traffic._asdict().items()}
        yield from (GaugeMetricFamily(f"moeedge_{name}", *rest) for name, rest in gauges.items())
        yield from (CounterMetricFamily(f"moeedge_{name}", *rest) for name, rest in counters.items())
        experts = CounterMetricFamily(
            "moeedge_expert_tokens", "Routed there while decoding", labels=["layer", "expert"]
        )
        counts = self._worker.expert_counts
        for place, tokens in zip(counts.experts, counts.tokens.tolist(), strict=True):
            experts.add_metric(list(map(str, place)), tokens)
        yield experts
