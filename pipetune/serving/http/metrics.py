"""What `/metrics` reports."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_INPUTS = [2**power for power in range(11)]
_TOKENS = [2**power for power in range(4, 17)]


class Metrics:
    """The Prometheus metrics of one server."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter(
            "pipetune_requests",
            "Requests that have ended. 499: the caller left.",
            ["route", "status"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "pipetune_request_seconds", "The time to a 200 reply.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.in_progress = Gauge(
            "pipetune_requests_in_progress", "Requests that are arriving, queued or computed.", registry=registry
        )
        self.batch_inputs = Histogram(
            "pipetune_batch_inputs", "The texts or pairs of each batch.", buckets=_INPUTS, registry=registry
        )
        self.batch_tokens = Histogram(
            "pipetune_batch_tokens", "The tokens of each batch.", buckets=_TOKENS, registry=registry
        )
        self.truncated_inputs = Counter(
            "pipetune_truncated_inputs", "Inputs that were longer than the model reads.", registry=registry
        )
