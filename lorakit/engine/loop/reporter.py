"""Turns what the scheduler and the stepper do into events. With no listener, each method returns at once."""

import hashlib
import time
from itertools import groupby
from typing import Any, Literal

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.events import (
    AdmitEvent,
    DecodeEvent,
    DraftEvent,
    EvictEvent,
    FinishEvent,
    ImageEvent,
    PreemptEvent,
    PrefillEvent,
    short,
)
from lorakit.base.hooks import Hooks
from lorakit.engine.cache.blocks import BlockPool, Label
from lorakit.engine.images.cache import Entry
from lorakit.engine.images.prompt import Tile
from lorakit.engine.sequence import Sequence, Span
from lorakit.results import Completion


class Reporter:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks

    def admitted(self, sequence: Sequence, prefix_caching: bool) -> None:
        if not self.hooks.wants(AdmitEvent):
            return
        reusable, found = sequence.first_logit_position // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS
        salt, is_first = sequence.sampling.cache_salt, sequence.cached_tokens is None
        waited = sequence.lease.waited_seconds if sequence.lease and is_first else 0.0
        self.hooks.emit(
            AdmitEvent,
            **_about(sequence),
            resumed=not is_first,
            prompt_token_ids=tuple(sequence.tokens[: sequence.prompt_length]),
            cached_tokens=sequence.computed,
            reusable_tokens=reusable * BLOCK_TOKENS,
            missed_key=short(sequence.block_keys[found]) if prefix_caching and found < reusable else None,
            prefix_caching=prefix_caching,
            scores_prompt=sequence.first_logit_position < len(sequence.tokens) - 1,
            adapter_version=short(sequence.lease.digest) if sequence.lease else None,
            salt=None if salt is None else short(hashlib.sha256(salt.encode()).digest()),
            queue_seconds=max(0.0, time.perf_counter() - sequence.queued_at - waited),
            adapter_load_seconds=sequence.adapter_load_seconds + waited if is_first else 0.0,
            **_images_of(sequence),
        )

    def computed(self, spans: list[Span], seconds: float, pool: BlockPool) -> None:
        if not (self.hooks.wants(PrefillEvent) or self.hooks.wants(DecodeEvent)):
            return
        step = {
            "seconds": seconds,
            "batch_requests": len(spans),
            "batch_tokens": sum(span.stop - span.start for span in spans),
            "kv_blocks_in_use": pool.in_use,
            "kv_blocks_cached": pool.idle,
            "kv_blocks_total": pool.capacity,
        }
        for span in spans:
            sequence, start, stop = span.sequence, span.start, span.stop
            if span.is_decoding:
                self.hooks.emit(DecodeEvent, **_about(sequence), **step, position=start)
            else:
                counts = {"reused_tokens": sequence.reused_tokens, "computed_tokens": stop - start}
                self.hooks.emit(PrefillEvent, **_about(sequence), **step, **counts, start=start, stop=stop)

    def drafted(self, span: Span, drafter: str, accepted: int, seconds: float) -> None:
        if self.hooks.wants(DraftEvent):
            counts = {"position": span.start + 1, "proposed": len(span.drafts), "accepted": accepted}
            self.hooks.emit(DraftEvent, **_about(span.sequence), **counts, drafter=drafter, seconds=seconds)

    def preempted(self, sequence: Sequence, needy: Sequence) -> None:
        self.hooks.emit(PreemptEvent, **_about(sequence), tokens=sequence.computed, for_request_id=needy.id)

    def evicted(self, labels: list[Label], reason: Literal["full", "cleared"], needy: Sequence | None) -> None:
        if not self.hooks.wants(EvictEvent):
            return
        for (owner, adapter), group in groupby(labels, key=lambda label: (label.request_id, label.adapter)):
            run = sorted(group, key=lambda label: label.depth)
            self.hooks.emit(
                EvictEvent,
                request_id=needy.id if needy else None,
                adapter=adapter,
                cache="kv",
                reason=reason,
                owner_request_id=owner,
                block_keys=tuple(short(label.key) for label in run),
                start=run[0].depth * BLOCK_TOKENS,
                stop=(run[-1].depth + 1) * BLOCK_TOKENS,
            )

    def imaged(self, sequence: Sequence, tile: Tile, source: str, seconds: float = 0.0) -> None:
        if self.hooks.wants(ImageEvent):
            index, tiles = (tile.image.index, len(tile.image.layout.tile_tokens)) if tile.image else (None, 1)
            which = {"image": index, "tile": tile.index, "tiles": tiles, "key": short(tile.key)}
            self.hooks.emit(ImageEvent, **_about(sequence), **which, source=source, seconds=seconds)

    def images_evicted(self, entries: list[Entry], reason: Literal["full", "cleared"], needy: Sequence | None) -> None:
        for entry in entries:
            self.hooks.emit(
                EvictEvent,
                request_id=needy.id if needy else None,
                adapter=entry.adapter,
                cache="image",
                reason=reason,
                owner_request_id=entry.request_id,
                image_key=short(entry.key),
                image_bytes=entry.nbytes,
            )

    def finished(self, sequence: Sequence, completion: Completion) -> None:
        if self.hooks.wants(FinishEvent):
            self.hooks.emit(
                FinishEvent,
                **_about(sequence),
                finish_reason=completion.finish_reason,
                error=completion.error,
                token_ids=tuple(completion.token_ids),
                prompt_tokens=completion.prompt_tokens,
                cached_tokens=completion.cached_tokens,
                first_token_seconds=completion.first_token_seconds,
                total_seconds=completion.total_seconds,
            )


def _images_of(sequence: Sequence) -> dict[str, Any]:
    if (placed := sequence.images) is None:
        return {}
    return {
        "image_positions": tuple(placed.first_dependent_positions),
        "image_digests": tuple(map(short, placed.digests)),
    }


def _about(sequence: Sequence) -> dict[str, Any]:
    return {"request_id": sequence.id, "adapter": sequence.adapter_name}
