"""Where a request's images lie among its tokens."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lorakit.base.batch import ImageView
from lorakit.engine.images.cache import CachedTile

if TYPE_CHECKING:
    from lorakit.models.vision.families.base import Layout, TilePixels
    from lorakit.models.vision.sources import ImageSource

EVERY_POSITION = range(2**62)


@dataclass(eq=False)
class PromptImage:
    """One image of a prompt, shared by all of the answers to that prompt."""

    index: int
    source: ImageSource  # kept in case it must be cut again
    digest: bytes  # of its size and pixels
    thumbnail: bytes  # a JPEG
    layout: Layout
    # By index, the tiles that may yet be encoded. Any that is missing is cut again.
    pixels: dict[int, TilePixels] = field(default_factory=dict)
    position: int = 0  # of its first placeholder

    @property
    def pixel_bytes(self) -> int:
        tiles = list(self.pixels.values())  # a copy, since a step may drop some meanwhile
        return sum(tile["pixel_values"].nbytes for tile in tiles)


@dataclass(frozen=True, eq=False)
class Tile:
    """What is encoded in one go.

    With cross-attention, the keys and values of all of a request's images are one more tile. That
    one has `parts` in the place of an `image`.
    """

    key: bytes
    positions: range  # the tokens that need it
    image: PromptImage | None
    index: int = 0  # among the tiles of its image
    parts: tuple[Tile, ...] = ()
    nbytes: int = 0  # where that is known beforehand
    runs: tuple[range, ...] = ()  # the tokens that its rows fill. Others may stand between them

    @property
    def rows(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True)
class VisibleRange:
    """From this position on, cross-attention sees the image tokens from `first` to `stop`."""

    position: int
    first: int
    stop: int
    precedes_images: bool = False


@dataclass(eq=False)
class PromptImages:
    """The images of one sequence. The cache and the runner ask it about a span's positions."""

    images: list[PromptImage]
    tiles: list[Tile]  # in the order of their positions
    rotary: list[int] = field(default_factory=list)  # with M-RoPE, three for each prompt token
    visible_ranges: list[VisibleRange] = field(default_factory=list)  # with cross-attention
    bidirectional: bool = False  # whether the tokens of a tile see each other's later ones too
    pinned: dict[Tile, CachedTile] = field(default_factory=dict)  # in the image cache

    @property
    def digests(self) -> list[bytes]:
        return [image.digest for image in self.images]

    @property
    def thumbnails(self) -> list[bytes]:
        return [image.thumbnail for image in self.images]

    @property
    def first_dependent_positions(self) -> list[int]:
        """For each image, the first token whose keys and values depend on it."""
        if self.visible_ranges:
            return [0] * len(self.images)
        return [image.position for image in self.images]

    @property
    def span_breaks(self) -> list[int]:
        """The positions at which `view_at` or `looks_ahead_at` changes, so that a span of a batch must end there."""
        if self.bidirectional:
            return [edge for tile in self.tiles for edge in (tile.positions.start, tile.positions.stop)]
        return [visible.position for visible in self.visible_ranges]

    def tiles_in(self, start: int, stop: int) -> Iterator[Tile]:
        first = bisect_right(self.tiles, start, key=lambda tile: tile.positions.stop)
        for index in range(first, len(self.tiles)):
            tile = self.tiles[index]
            if tile.positions.start >= stop:
                return
            yield tile

    def looks_ahead_at(self, position: int) -> bool:
        return self.bidirectional and any(self.tiles_in(position, position + 1))

    def run_across(self, edge: int) -> range | None:
        """The tokens that see each other from both sides of the start of this position, if any do."""
        if not self.bidirectional:
            return None
        return next((tile.positions for tile in self.tiles_in(edge, edge)), None)

    def key_of(self, start: int, stop: int) -> bytes:
        """What these tokens' keys and values depend on, besides the tokens."""
        tiles = self.tiles_in(start, stop)
        return b"".join(tile.key + tile.positions.start.to_bytes(8) for tile in tiles)

    def rows_in(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """The tower's rows that stand in for embeddings, each run with its first position."""
        for tile in self.tiles_in(start, stop):
            first_row = 0
            for run in tile.runs:
                first = max(start, run.start)
                last = min(stop, run.stop)
                if first < last:
                    offset = first_row - run.start  # from a position to a row of the tile
                    yield first, self.pinned[tile].value[first + offset : last + offset]
                first_row += len(run)

    def rotary_in(self, start: int, stop: int) -> tuple[int, ...]:
        if not self.rotary:
            return ()
        rotary = self.rotary[3 * start : 3 * stop]
        # The answer counts on from the prompt's last token, which is the furthest on some axis.
        prompt_length = len(self.rotary) // 3
        shift = max(self.rotary[-3:]) + 1 - prompt_length
        for position in range(max(start, prompt_length), stop):
            rotary += [position + shift] * 3
        return tuple(rotary)

    def view_at(self, position: int) -> ImageView | None:
        if not self.visible_ranges:
            return None
        index = bisect_right(self.visible_ranges, position, key=lambda each: each.position) - 1
        visible = self.visible_ranges[index]
        memory = self.pinned[self.tiles[0]].value
        return ImageView(memory, visible.first, visible.stop, visible.precedes_images)
