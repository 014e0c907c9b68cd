"""What /metrics tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from zoo.engine.driver import Driver
from zoo.replies.reply import Reply

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self, driver: Driver, open_requests: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        pool = driver.engine.pool
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "requests_open": ("Requests that have been let in and have not ended", open_requests),
            "num_requests_running": ("Choices that hold cache", lambda: driver.count_requests(started=True)),
            "num_requests_waiting": (
                "Choices that wait for cache or a place",
                lambda: driver.count_requests(started=False),
            ),
            "cache_bytes": (
                "Keys, values and states in use, with remembered prefixes",
                lambda: sum(store.in_use * store.row_bytes for store in (pool.pages, pool.states)),
            ),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"zoo_{name}", meaning, registry=registry).set_function(read)
        self.requests = Counter("zoo_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "zoo_e2e_request_latency_seconds", "From arrival to the end", ["route"], buckets=_SECONDS, registry=registry
        )
        self.first_token_seconds = Histogram(
            "zoo_time_to_first_token_seconds", "From arrival to the first token", buckets=_SECONDS, registry=registry
        )
        self.generated_tokens = Counter("zoo_generation_tokens", "Tokens generated", registry=registry)
        self._replies = Counter("zoo_replies", "Finished choices", ["model", "finish_reason"], registry=registry)
        self._prompt_tokens = Counter("zoo_prompt_tokens", "In the prompts of finished choices", registry=registry)
        self._cached_tokens = Counter("zoo_cached_prompt_tokens", "Those that were not read again", registry=registry)

    def count_reply(self, model_name: str, reply: Reply) -> None:
        self._replies.labels(model_name, reply.finish_reason).inc()
        self._prompt_tokens.inc(reply.prompt_tokens)
        self._cached_tokens.inc(reply.cached_tokens)
