"""Turns what the engine does into events. With no listener, no event is built."""

import hashlib
import time
from itertools import groupby
from typing import Any

from lorakit.base.events import (
    AdmitEvent,
    DecodeEvent,
    DraftEvent,
    EvictEvent,
    EvictionReason,
    FinishEvent,
    GroupName,
    ImageEvent,
    PreemptEvent,
    PrefillEvent,
    short,
)
from lorakit.base.hooks import Hooks
from lorakit.engine.cache.records import CachedBlock, CacheUsage, PrefixMatch
from lorakit.engine.images.cache import CachedTile
from lorakit.engine.images.prompt import Tile
from lorakit.engine.sequence import Sequence, Span
from lorakit.results import Completion


class Reporter:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks

    def admitted(self, sequence: Sequence, prefix: PrefixMatch, prefix_caching: bool) -> None:
        if not self.hooks.wants(AdmitEvent):
            return
        resumed = sequence.cached_tokens is not None
        queue_seconds = time.perf_counter() - sequence.queued_at
        adapter_load_seconds = 0.0
        if not resumed:
            waited_for_adapter = sequence.lease.waited_seconds if sequence.lease else 0.0
            queue_seconds = max(0.0, queue_seconds - waited_for_adapter)
            adapter_load_seconds = sequence.adapter_load_seconds + waited_for_adapter
        salt = sequence.sampling.cache_salt
        self.hooks.emit(
            AdmitEvent,
            **_identity(sequence),
            resumed=resumed,
            prompt_token_ids=tuple(sequence.tokens[: sequence.prompt_length]),
            cached_tokens=prefix.cached_tokens,
            reusable_tokens=prefix.reusable_tokens,
            missed_key=short(prefix.missed_key) if prefix.missed_key else None,
            stranded_tokens=prefix.matched_tokens - prefix.cached_tokens,
            lacking=prefix.lacking,
            prefix_caching=prefix_caching,
            scores_prompt=_needs_many_outputs(sequence),
            task=sequence.task.name if sequence.task else "generate",
            adapter_version=short(sequence.lease.digest) if sequence.lease else None,
            salt=None if salt is None else short(hashlib.sha256(salt.encode()).digest()),
            queue_seconds=queue_seconds,
            adapter_load_seconds=adapter_load_seconds,
            **_image_fields(sequence),
        )

    @property
    def wants_spans(self) -> bool:
        """Whether anyone listens to `computed`."""
        return self.hooks.wants(PrefillEvent) or self.hooks.wants(DecodeEvent)

    def computed(self, spans: list[Span], seconds: float, usage: CacheUsage) -> None:
        step_fields = {
            "seconds": seconds,
            "batch_requests": len(spans),
            "batch_tokens": sum(span.stop - span.start for span in spans),
            "kv_blocks_in_use": usage.blocks.in_use,
            "kv_blocks_cached": usage.blocks.cached,
            "kv_blocks_total": usage.blocks.total,
            "window_blocks_in_use": usage.window_blocks.in_use,
            "window_blocks_cached": usage.window_blocks.cached,
            "state_slots_in_use": usage.state_slots.in_use,
            "state_slots_cached": usage.state_slots.cached,
        }
        for span in spans:
            identity = _identity(span.sequence)
            if span.is_decoding:
                self.hooks.emit(DecodeEvent, **identity, **step_fields, position=span.start)
            else:
                self.hooks.emit(
                    PrefillEvent,
                    **identity,
                    **step_fields,
                    start=span.start,
                    stop=span.stop,
                    reused_tokens=span.sequence.reused_tokens,
                    computed_tokens=span.stop - span.start,
                )

    def drafted(self, span: Span, drafter: str, accepted: int, seconds: float) -> None:
        if not self.hooks.wants(DraftEvent):
            return
        self.hooks.emit(
            DraftEvent,
            **_identity(span.sequence),
            drafter=drafter,
            position=span.start + 1,
            proposed=len(span.drafts),
            accepted=accepted,
            seconds=seconds,
        )

    def preempted(self, sequence: Sequence, in_favor_of: Sequence) -> None:
        self.hooks.emit(
            PreemptEvent,
            **_identity(sequence),
            tokens=sequence.computed,
            for_request_id=in_favor_of.id,
        )

    def blocks_evicted(
        self,
        cache: GroupName,
        blocks: list[CachedBlock],
        reason: EvictionReason,
        in_favor_of: Sequence | None,
    ) -> None:
        """One event for each run of blocks that the same request computed."""
        if not self.hooks.wants(EvictEvent):
            return
        runs = groupby(blocks, key=lambda block: (block.request_id, block.adapter))
        for (owner, adapter), unsorted in runs:
            run = sorted(unsorted, key=lambda block: block.start)
            self.hooks.emit(
                EvictEvent,
                request_id=in_favor_of.id if in_favor_of else None,
                adapter=adapter,
                cache=cache,
                reason=reason,
                owner_request_id=owner,
                block_keys=tuple(short(block.key) for block in run),
                start=run[0].start,
                stop=run[-1].stop,
            )

    def tile_needed(self, sequence: Sequence, tile: Tile, source: str, seconds: float = 0.0) -> None:
        if not self.hooks.wants(ImageEvent):
            return
        image = tile.image
        self.hooks.emit(
            ImageEvent,
            **_identity(sequence),
            source=source,
            image=image.index if image else None,
            tile=tile.index,
            tiles=len(image.layout.tile_tokens) if image else 1,
            key=short(tile.key),
            seconds=seconds,
        )

    def images_evicted(
        self,
        entries: list[CachedTile],
        reason: EvictionReason,
        in_favor_of: Sequence | None,
    ) -> None:
        for entry in entries:
            self.hooks.emit(
                EvictEvent,
                request_id=in_favor_of.id if in_favor_of else None,
                adapter=entry.adapter,
                cache="image",
                reason=reason,
                owner_request_id=entry.request_id,
                image_key=short(entry.key),
                image_bytes=entry.nbytes,
            )

    def finished(self, sequence: Sequence, completion: Completion) -> None:
        if not self.hooks.wants(FinishEvent):
            return
        self.hooks.emit(
            FinishEvent,
            **_identity(sequence),
            finish_reason=completion.finish_reason,
            error=completion.error,
            public_error=sequence.error.public_message if sequence.error else None,
            token_ids=tuple(completion.token_ids),
            prompt_tokens=completion.prompt_tokens,
            cached_tokens=completion.cached_tokens,
            first_token_seconds=completion.first_token_seconds,
            total_seconds=completion.total_seconds,
        )


def _identity(sequence: Sequence) -> dict[str, Any]:
    return {"request_id": sequence.id, "adapter": sequence.adapter_name}


def _needs_many_outputs(sequence: Sequence) -> bool:
    if sequence.task:
        return len(sequence.task.positions) > 1
    return sequence.first_logit_position < len(sequence.tokens) - 1


def _image_fields(sequence: Sequence) -> dict[str, Any]:
    images = sequence.images
    if images is None:
        return {}
    return {
        "image_positions": tuple(images.first_dependent_positions),
        "image_digests": tuple(map(short, images.digests)),
    }
