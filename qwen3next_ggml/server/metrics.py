"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from .._engine.reply import Timings

# Each counter's name, the field of Timings that it sums, and its description.
_COUNTERS = (
    ("prompt_tokens", "evaluated_tokens", "Prompt tokens that were evaluated"),
    ("prompt_tokens_cached", "cached_tokens", "Prompt tokens that came from the cache"),
    ("prompt_seconds", "prompt_seconds", "Seconds that requests spent on their prompts"),
    ("tokens_predicted", "generated_tokens", "Generated tokens"),
    ("tokens_predicted_seconds", "decode_seconds", "Seconds that requests spent generating"),
    ("spec_decode_num_draft_tokens", "drafted_tokens", "Drafted tokens"),
    ("spec_decode_num_accepted_tokens", "accepted_tokens", "Drafted tokens that were accepted"),
)
_GAUGES = (
    ("requests_processing", "Requests that are running"),
    ("requests_deferred", "Requests that wait for a place"),
    ("cache_bytes", "RAM that idle conversations hold"),
)
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, usage: Callable[[], tuple[int, ...]]) -> None:
        """`usage` gives the values of `_GAUGES`."""
        self._usage = usage
        self._registry = registry = CollectorRegistry()
        self._counters = {
            field: Counter(f"llamacpp:{name}", text, registry=registry)
            for name, field, text in _COUNTERS
        }
        self._gauges = [
            Gauge(f"llamacpp:{name}", text, registry=registry) for name, text in _GAUGES
        ]
        self._requests = Counter(
            "llamacpp:requests", "Requests for a reply", ["path", "status"], registry=registry
        )
        self._prompts = Histogram(
            "llamacpp:prompt_duration_seconds",
            "Seconds from the start of a prompt to its first token",
            buckets=_BUCKETS,
            registry=registry,
        )

    def count_request(self, path: str, status: int) -> None:
        self._requests.labels(path, status).inc()

    def count_tokens(self, timings: Timings) -> None:
        for field, counter in self._counters.items():
            counter.inc(getattr(timings, field))
        if timings.generated_tokens:
            self._prompts.observe(timings.prompt_seconds)

    def text(self) -> bytes:
        for gauge, value in zip(self._gauges, self._usage(), strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
