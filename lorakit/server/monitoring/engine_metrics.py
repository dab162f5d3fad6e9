"""An engine's events and counters, as Prometheus metrics."""

import math
import re
from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.events import (
    AdapterEvent,
    AdmitEvent,
    DecodeEvent,
    DraftEvent,
    Event,
    EvictEvent,
    FinishEvent,
    ImageEvent,
    PrefillEvent,
)

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
MOST_ADAPTER_LABELS = 64

_BLEND = re.compile(r"[-+.e\d]+\*")  # events name a blend as "0.5*sql + 0.5*json"
_GAUGES = {
    "requests_preparing": "Answers whose prompt, images or schema are being prepared, or wait for that.",
    "requests_running": "Answers being computed.",
    "requests_waiting": "Answers in the queue.",
    "kv_blocks_in_use": "KV cache blocks that running answers hold.",
    "kv_blocks_cached": "KV cache blocks that hold only cached prefixes.",
    "window_blocks": "Blocks for the layers with a sliding window.",
    "window_blocks_in_use": "Blocks of windowed layers that running answers hold.",
    "window_blocks_cached": "Blocks of windowed layers that hold only cached prefixes.",
    "state_slots": "Slots for recurrent state.",
    "state_slots_in_use": "Slots of recurrent state that running answers hold.",
    "state_slots_cached": "Slots of recurrent state that hold only snapshots.",
    "adapters_resident": "Adapter versions in memory.",
    "adapters_pinned": "Adapter versions that answers hold.",
    "adapter_bytes": "Memory that adapters take.",
    "image_bytes": "Memory that encoded images take.",
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "preemptions": "Answers sent back to the queue for want of blocks.",
}


class EngineMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._labelled: set[str] = set()
        self._last_step_times: dict[str | None, float] = {}
        self._queue = self._histogram("queue", "From submission to admission.")
        self._first_token = self._histogram("time_to_first_token", "From submission to the first token.")
        self._between_tokens = self._histogram("time_between_tokens", "Between the steps that add to an answer.")
        self._total = self._histogram("answer", "From submission to the end.")
        self._adapter_load = self._histogram("adapter_load", "Reading an adapter.")
        self._answers = self._counter("answers", "Answers that ended.", "adapter", "finish_reason")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens admitted.", "adapter")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in the prefix cache.", "adapter")
        self._generated = self._counter("generated_tokens", "Tokens of answers that ended.", "adapter")
        self._proposed = self._counter("draft_tokens_proposed", "Tokens guessed by speculation.", "adapter")
        self._accepted = self._counter("draft_tokens_accepted", "Guesses that were right.", "adapter")
        self._tiles = self._counter("image_tiles", "Tiles that were needed, by where they came from.", "source")
        self._evictions = self._counter("evictions", "Blocks, snapshots, adapters or tiles.", "cache", "reason")

    def observe(self, event: Event) -> None:
        match event:
            case DecodeEvent() | PrefillEvent():
                self._stepped(event)
            case AdmitEvent(resumed=False):
                self._queue.observe(event.queue_seconds)
                self._prompt.labels(self._label(event)).inc(len(event.prompt_token_ids))
                self._cached.labels(self._label(event)).inc(event.cached_tokens)
            case DraftEvent():
                self._proposed.labels(self._label(event)).inc(event.proposed)
                self._accepted.labels(self._label(event)).inc(event.accepted)
            case EvictEvent():
                self._evictions.labels(event.cache, event.reason).inc(len(event.block_keys) or 1)
            case ImageEvent():
                self._tiles.labels(event.source).inc()
            case AdapterEvent(action="load" | "replace"):
                self._adapter_load.observe(event.seconds)
            case FinishEvent():
                self._finished(event)

    def collect(self, stats: Mapping[str, Any]) -> list[Metric]:
        blocks = math.ceil(stats["kv_cache_tokens"] / BLOCK_TOKENS)
        metrics: list[Metric] = [GaugeMetricFamily("lorakit_kv_blocks", "Blocks in the KV cache.", blocks)]
        for name, text in _GAUGES.items():
            metrics.append(GaugeMetricFamily(f"lorakit_{name}", text, stats[name]))
        for name, text in _COUNTERS.items():
            metrics.append(CounterMetricFamily(f"lorakit_{name}", text, stats[name]))
        return [*metrics, *self._registry.collect()]

    def _stepped(self, event: DecodeEvent | PrefillEvent) -> None:
        before = self._last_step_times.get(event.request_id)
        self._last_step_times[event.request_id] = event.time
        if before is not None and isinstance(event, DecodeEvent):
            self._between_tokens.observe(max(0.0, event.time - before))

    def _finished(self, event: FinishEvent) -> None:
        self._last_step_times.pop(event.request_id, None)
        self._answers.labels(self._label(event), event.finish_reason).inc()
        self._generated.labels(self._label(event)).inc(len(event.token_ids))
        self._total.observe(event.total_seconds)
        if event.first_token_seconds is not None:
            self._first_token.observe(event.first_token_seconds)

    def _label(self, event: Event) -> str:
        """Each label is a time series for good, and clients choose the names and the weights of blends."""
        if event.adapter is None:
            return "(base)"
        if _BLEND.match(event.adapter):
            return "(blend)"
        if len(self._labelled) < MOST_ADAPTER_LABELS:
            self._labelled.add(event.adapter)
        return event.adapter if event.adapter in self._labelled else "(other)"

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"lorakit_{name}_seconds", text, buckets=_BUCKET_SECONDS, registry=self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"lorakit_{name}", text, labels, registry=self._registry)
