"""Encodes a tile when a span first needs it, and lets go of it after its last row."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lorakit.base.errors import GenerationError, first_line, log
from lorakit.engine.images.cache import Entry, ImageCache
from lorakit.engine.images.prompt import PromptImages, Tile
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence

if TYPE_CHECKING:
    from lorakit.models.vision.vision import Vision


class ImageEncoder:
    """`tiles_per_step` bounds how long a step keeps its decoding neighbours waiting."""

    def __init__(self, vision: Vision | None, cache: ImageCache, reporter: Reporter, tiles_per_step: int) -> None:
        self.vision = vision
        self.cache = cache
        self.tiles_encoded = 0
        self.jobs: list[tuple[Sequence, PromptImages, Tile]] = []  # for this step
        self._reporter = reporter
        self._tiles_per_step = tiles_per_step

    def has_room(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Cross-attention pins its keys and values for a whole answer, so those must fit. One always may run."""
        if not (sequence.images and sequence.images.sights):
            return True
        tiles = (each.images.tiles[0] for each in (sequence, *running) if each.images)
        sizes = {tile.key: tile.nbytes for tile in tiles}
        return len(sizes) == 1 or sum(sizes.values()) <= self.cache.limit

    def admit(self, sequence: Sequence) -> None:
        """Drop the pixels that the prefix cache has made needless."""
        for tile in sequence.images.tiles if sequence.images else ():
            if tile.positions.stop <= sequence.computed:
                _drop_pixels(tile)
                self._reporter.imaged(sequence, tile, "prefix_cache")

    def reach(self, sequence: Sequence, start: int, stop: int) -> int:
        """How far a span can go on the tiles that are cached, and those that this step will encode."""
        if images := sequence.images:
            for tile in images.tiles_in(start, stop):
                if not self._secure(sequence, images, tile):
                    return max(start, tile.positions.start)
        return stop

    def encode(self) -> None:
        while self.jobs:
            sequence, images, tile = self.jobs.pop(0)
            entry, started = images.held[tile], time.perf_counter()
            try:
                value = self._compute(sequence, images, tile)
            except Exception as error:  # only the requests that need it fail
                log.exception("Encoding an image failed")
                entry.error = f"Its image could not be encoded: {first_line(error)}."
                if isinstance(error, TimeoutError):  # a signal handler's, which the caller's program awaits
                    raise
                continue
            self.cache.fill(entry, value, tile.nbytes or value.nbytes)
            self.tiles_encoded += tile.image is not None
            self._reporter.imaged(sequence, tile, "encoded", time.perf_counter() - started)
            self._unpin(sequence, images, tile.parts)
            _drop_pixels(tile)

    def failure(self, sequence: Sequence) -> str | None:
        held = sequence.images.held.values() if sequence.images else ()
        return next((entry.error for entry in held if entry.error), None)

    def advance(self, sequence: Sequence) -> None:
        if images := sequence.images:
            self._unpin(sequence, images, [tile for tile in images.held if tile.positions.stop <= sequence.computed])

    def release(self, sequence: Sequence) -> None:
        if images := sequence.images:
            self.jobs = [job for job in self.jobs if job[0] is not sequence]
            self._unpin(sequence, images, list(images.held))

    def clear(self) -> None:
        self._reporter.images_evicted(self.cache.forget(), "cleared", None)

    def close(self) -> None:
        self.vision = None
        self.cache.forget()

    def _secure(self, sequence: Sequence, images: PromptImages, tile: Tile) -> bool:
        if tile in images.held:
            return True
        if entry := self.cache.find(tile.key):
            images.held[tile] = self.cache.pin(entry)
            self._reporter.imaged(sequence, tile, "image_cache")
            self._unpin(sequence, images, tile.parts)
            _drop_pixels(tile)
            return True
        has_parts = all(self._secure(sequence, images, part) for part in tile.parts)
        if not has_parts or len(self.jobs) >= self._tiles_per_step:
            return False
        images.held[tile] = self.cache.pin(Entry(tile.key, sequence.id, sequence.adapter_name))
        self.jobs.append((sequence, images, tile))
        return True

    def _compute(self, sequence: Sequence, images: PromptImages, tile: Tile) -> Any:
        assert self.vision is not None
        terms = sequence.lease.packed if sequence.lease and sequence.lease.sees_images else ()
        if (image := tile.image) is None:
            if error := self.failure(sequence):
                raise GenerationError(error)
            seen = [self.vision.seen_tokens(each.layout) for each in images.images]
            return self.vision.memorise([images.held[part].value for part in tile.parts], seen, terms)
        if tile.index not in image.pixels:
            image.pixels = dict(list(enumerate(self.vision.family.cut(image.picture.pixels())[1]))[tile.index :])
        rows = self.vision.encode(image.pixels[tile.index], terms)
        if len(rows) != (self.vision.memory_tokens or len(tile.positions)):
            raise GenerationError(f"the tower gave {len(rows)} rows, so the processor does not go with the model")
        return rows

    def _unpin(self, sequence: Sequence, images: PromptImages, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if entry := images.held.pop(tile, None):
                self.cache.unpin(entry)
        self._reporter.images_evicted(self.cache.shrink(), "full", sequence)


def _drop_pixels(tile: Tile) -> None:
    for each in (tile, *tile.parts):
        if each.image:
            each.image.pixels.pop(each.index, None)
