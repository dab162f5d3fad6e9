"""Where a request's images lie among its tokens."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lorakit.base.batch import ImageView

if TYPE_CHECKING:
    from lorakit.engine.images.cache import Entry
    from lorakit.models.vision.families import Layout, TilePixels
    from lorakit.models.vision.pictures import Picture

EVERY_POSITION = range(2**62)


@dataclass(eq=False)
class PromptImage:
    index: int
    picture: Picture
    layout: Layout
    pixels: dict[int, TilePixels]  # of the tiles that may yet be encoded. Any that is missing can be cut again
    position: int = 0  # of its first placeholder


@dataclass(frozen=True, eq=False)
class Tile:
    """What is encoded in one go. With cross-attention, the keys and values of all the images count as one too."""

    key: bytes
    positions: range  # the tokens that need it
    image: PromptImage | None
    index: int = 0
    parts: tuple[Tile, ...] = ()  # what it is made from
    nbytes: int = 0  # where that is known beforehand


@dataclass(frozen=True)
class Sight:
    """From this position on, cross-attention sees the image tokens from `first` to `stop`."""

    position: int
    first: int
    stop: int
    precedes_images: bool = False


@dataclass(eq=False)
class PromptImages:
    images: list[PromptImage]
    tiles: list[Tile]  # in the order of their positions
    rotary: list[int] = field(default_factory=list)  # with M-RoPE, three for each token of the prompt
    sights: list[Sight] = field(default_factory=list)
    held: dict[Tile, Entry] = field(default_factory=dict)  # pinned in the image cache

    def tiles_in(self, start: int, stop: int) -> Iterator[Tile]:
        for index in range(bisect_right(self.tiles, start, key=lambda tile: tile.positions.stop), len(self.tiles)):
            if self.tiles[index].positions.start >= stop:
                return
            yield self.tiles[index]

    def key_of(self, start: int, stop: int) -> bytes:
        """What these tokens' keys and values depend on, besides the tokens."""
        return b"".join(tile.key + tile.positions.start.to_bytes(8) for tile in self.tiles_in(start, stop))

    def rows_in(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Each position from which the tower's rows stand in for the embeddings, with those rows."""
        for tile in self.tiles_in(start, stop):
            if tile.image:
                first, origin = max(start, tile.positions.start), tile.positions.start
                yield first, self.held[tile].value[first - origin : stop - origin]

    def rotary_in(self, start: int, stop: int) -> tuple[int, ...]:
        if not self.rotary:
            return ()
        # The answer counts on from the prompt's last token, which is the furthest on one axis at least.
        known = len(self.rotary) // 3
        shift = max(self.rotary[-3:]) + 1 - known
        later = (position + shift for position in range(max(start, known), stop) for _ in range(3))
        return (*self.rotary[3 * start : 3 * stop], *later)

    def view_at(self, position: int) -> ImageView | None:
        if not self.sights:
            return None
        sight = self.sights[bisect_right(self.sights, position, key=lambda each: each.position) - 1]
        return ImageView(self.held[self.tiles[0]].value, sight.first, sight.stop, sight.precedes_images)
