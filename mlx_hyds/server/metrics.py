"""What GET /metrics reports, in Prometheus' format."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)  # a prefill can take minutes


class Metrics:
    """One server's metrics. No label holds anything that a client wrote."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "mlx_hyds", "registry": self.registry}
        self.responses = Counter("responses", "HTTP responses", ["path", "status"], **own)
        self.failures = Counter("failures", "Replies that the engine could not finish", **own)
        self.requests = Gauge("requests", "Requests that the engine has", ["phase"], **own)
        self.tokens = Counter(
            "tokens", "Prompt tokens, cached or prefilled, and reply tokens", ["kind"], **own
        )
        self.seconds = Counter("phase_seconds", "Summed over all requests", ["phase"], **own)
        self.drafts = Counter("drafts", "Draft tokens", ["kind"], **own)
        self.misses = Counter(
            "cache_misses", "Prompts that parted from their nearest match", ["cause"], **own
        )
        self.queue = Histogram("queue_seconds", "From arrival to prefill", buckets=SECONDS, **own)
        self.first_token = Histogram(
            "first_token_seconds", "From arrival to the first token", buckets=SECONDS, **own
        )
        self.memory = Gauge(
            "memory_bytes", "In use, usable, and held by the prefix cache", ["kind"], **own
        )
        self.loaded = Gauge("model_loaded", "0 while an idle model is unloaded", **own)
        for kind in ("cached", "prefilled", "reply"):  # a rate needs the zero that came before
            self.tokens.labels(kind)

    def total(self, kind: str) -> int:
        """The tokens of this kind so far."""
        return int(self.registry.get_sample_value("mlx_hyds_tokens_total", {"kind": kind}) or 0)
