"""The load under vLLM's names, by which TRL's asynchronous trainers decide how many requests to send."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from lorakit.base.batch import BLOCK_TOKENS

# TRL's patterns match only a series that has labels.
_ENGINE = {"engine": "0"}


def as_vllm_metrics(metrics: list[Metric]) -> list[Metric]:
    """Summed over replicas."""

    def total(name: str) -> float:
        samples = (sample for metric in metrics for sample in metric.samples)
        return sum(sample.value for sample in samples if sample.name == f"lorakit_{name}")

    blocks = total("kv_blocks")
    if not blocks:  # no replica has answered
        return []
    preemptions = CounterMetricFamily("vllm:num_preemptions", "As lorakit_preemptions.", labels=list(_ENGINE))
    preemptions.add_metric(list(_ENGINE.values()), total("preemptions_total"))
    cache = {"kv_cache_size_tokens": str(int(blocks) * BLOCK_TOKENS)}
    pools = [name for name in ("kv_blocks", "window_blocks", "state_slots") if total(name)]
    fullest = max(total(f"{name}_in_use") / total(name) for name in pools)
    return [
        _gauge("num_requests_running", "As lorakit_requests_running.", total("requests_running")),
        _gauge("num_requests_waiting", "As lorakit_requests_waiting.", total("requests_waiting")),
        _gauge("kv_cache_usage_perc", "The share of the fullest cache that is in use.", fullest),
        _gauge("cache_config_info", "The size of the KV cache, in its label.", 1, cache),
        preemptions,
    ]


def _gauge(name: str, text: str, value: float, labels: dict[str, str] = _ENGINE) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
