"""What /metrics reports. The names are vLLM's, so that its dashboards and autoscalers work."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsa_jax.engine.online import EngineThread

_LABEL = "model_name"
_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics(Collector):
    def __init__(self, thread: EngineThread, model: str) -> None:
        self._thread, self._model = thread, model
        self._prompt_tokens = 0
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._first_token = prometheus_client.Histogram(
            "vllm:time_to_first_token_seconds",
            "From a request's arrival to the first token of each of its prompts.",
            [_LABEL],
            buckets=_SECONDS,
            registry=self._registry,
        ).labels(model)

    def record_first_token(self, prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens += prompt_tokens
        self._first_token.observe(seconds)

    def text(self) -> bytes:
        """All metrics, in Prometheus's text format."""
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The metrics that are read off the engine. Prometheus's registry calls this."""
        load, generated = self._thread.load, self._thread.engine.stats.tokens
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences that have a seat.", load.running),
            (gauge, "num_requests_waiting", "Sequences that wait for one.", load.waiting),
            (gauge, "kv_cache_usage_perc", "The share of pages in use, 0 to 1.", load.cache_usage),
            (counter, "prompt_tokens", "Tokens of prefilled prompts.", self._prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", generated),
        ):
            family = kind(f"vllm:{name}", meaning, labels=[_LABEL])
            family.add_metric([self._model], value)
            yield family
