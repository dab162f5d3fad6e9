"""Encodes a tile when a span first needs it, and lets go of it after its last row."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from lorakit.base.errors import Detail, GenerationError, first_line, log
from lorakit.engine.images.cache import CachedTile, ImageCache
from lorakit.engine.images.prompt import PromptImages, Tile
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence

if TYPE_CHECKING:
    from lorakit.models.vision.vision import Vision


class EncodeJob(NamedTuple):
    sequence: Sequence
    images: PromptImages
    tile: Tile


class ImageEncoder:
    """`tiles_per_step` bounds how long a step keeps its decoding neighbours waiting."""

    def __init__(
        self,
        vision: Vision | None,
        cache: ImageCache,
        reporter: Reporter,
        tiles_per_step: int,
    ) -> None:
        self.vision = vision
        self.cache = cache
        self.tiles_encoded = 0
        self.jobs: list[EncodeJob] = []  # for this step
        self._reporter = reporter
        self._tiles_per_step = tiles_per_step

    def has_room(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Tiles that are pinned for a whole answer must fit in the cache, unless they are alone."""
        if not (sequence.images and self.vision and self.vision.pins_whole_answer):
            return True
        sizes: dict[bytes, int] = {}
        for each in (sequence, *running):
            if each.images:
                sizes |= {tile.key: tile.nbytes for tile in each.images.tiles}
        return len(sizes) == 1 or sum(sizes.values()) <= self.cache.limit

    def admit(self, sequence: Sequence) -> None:
        """Drop the pixels that the prefix cache has made needless."""
        if sequence.images is None:
            return
        for tile in sequence.images.tiles:
            if tile.positions.stop <= sequence.computed:
                _drop_pixels(tile)
                self._reporter.tile_needed(sequence, tile, "prefix_cache")

    def reach(self, sequence: Sequence, start: int, stop: int) -> int:
        """How far a span can go on the tiles that are cached, or that this step will encode.

        It never ends among tokens that see each other, so one that starts there may go beyond `stop`.
        """
        if sequence.images is None:
            return stop
        if run := sequence.images.run_across(stop):
            stop = run.start if start < run.start else run.stop
        for tile in sequence.images.tiles_in(start, stop):
            if not self._pin_or_schedule(sequence, sequence.images, tile):
                return max(start, tile.positions.start)
        return stop

    def encode(self) -> None:
        while self.jobs:
            sequence, images, tile = self.jobs.pop(0)
            entry = images.pinned[tile]
            started = time.perf_counter()
            try:
                value = self._compute(sequence, images, tile)
            except Exception as error:  # only the requests that need the tile fail
                log.exception("Encoding an image failed")
                entry.error = first_line(error)
                # This one is a signal handler's, and the caller's program is waiting for it.
                if isinstance(error, TimeoutError):
                    raise
                continue
            self.cache.fill(entry, value, tile.nbytes or value.nbytes)
            if tile.image is not None:
                self.tiles_encoded += 1
            self._reporter.tile_needed(sequence, tile, "encoded", time.perf_counter() - started)
            self._drop_inputs(sequence, images, tile)

    def failure(self, sequence: Sequence) -> GenerationError | None:
        cause = _first_error(sequence.images) if sequence.images else None
        if cause is None:
            return None
        return GenerationError("Its image could not be encoded: ", Detail(cause), ".")

    def advance(self, sequence: Sequence) -> None:
        """Unpin the tiles whose last row has been computed."""
        images = sequence.images
        if images:
            passed = [tile for tile in images.pinned if tile.positions.stop <= sequence.computed]
            self._unpin(sequence, images, passed)

    def release(self, sequence: Sequence) -> None:
        images = sequence.images
        if images:
            self.jobs = [job for job in self.jobs if job.sequence is not sequence]
            self._unpin(sequence, images, list(images.pinned))

    def clear(self) -> None:
        self._reporter.images_evicted(self.cache.forget(), "cleared", None)

    def close(self) -> None:
        self.vision = None
        self.cache.forget()

    def _pin_or_schedule(self, sequence: Sequence, images: PromptImages, tile: Tile) -> bool:
        """Whether the tile will be ready when this step's pass runs."""
        if tile in images.pinned:
            return True
        cached = self.cache.find(tile.key)
        if cached:
            images.pinned[tile] = self.cache.pin(cached)
            self._reporter.tile_needed(sequence, tile, "image_cache")
            self._drop_inputs(sequence, images, tile)
            return True
        has_parts = all(self._pin_or_schedule(sequence, images, part) for part in tile.parts)
        if not has_parts or len(self.jobs) >= self._tiles_per_step:
            return False
        images.pinned[tile] = self.cache.pin(CachedTile(tile.key, sequence.id, sequence.adapter_name))
        self.jobs.append(EncodeJob(sequence, images, tile))
        return True

    def _compute(self, sequence: Sequence, images: PromptImages, tile: Tile) -> Any:
        assert self.vision is not None
        lease = sequence.lease
        terms = lease.packed if lease and lease.sees_images else ()
        image = tile.image
        if image is None:
            cause = _first_error(images)
            if cause is not None:
                raise GenerationError(cause)
            parts = [images.pinned[part].value for part in tile.parts]
            return self.vision.make_memory(parts, [each.layout for each in images.images], terms)

        if tile.index not in image.pixels:
            tiles = self.vision.cut_again(image.source)
            image.pixels = dict(enumerate(tiles[tile.index :], start=tile.index))
        rows = self.vision.encode(image.pixels[tile.index], terms)
        if len(rows) != (self.vision.family.memory_tokens or tile.rows):
            raise GenerationError(
                f"the tower gave {len(rows)} rows, so the processor does not go with the model",
            )
        return rows

    def _drop_inputs(self, sequence: Sequence, images: PromptImages, tile: Tile) -> None:
        """Let go of what a tile is made from, now that the tile itself is pinned."""
        self._unpin(sequence, images, tile.parts)
        _drop_pixels(tile)

    def _unpin(self, sequence: Sequence, images: PromptImages, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if tile in images.pinned:
                self.cache.unpin(images.pinned.pop(tile))
        self._reporter.images_evicted(self.cache.shrink(), "full", sequence)


def _first_error(images: PromptImages) -> str | None:
    return next((entry.error for entry in images.pinned.values() if entry.error), None)


def _drop_pixels(tile: Tile) -> None:
    for each in (tile, *tile.parts):
        if each.image:
            each.image.pixels.pop(each.index, None)
