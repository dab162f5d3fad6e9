"""A block is a mixer, which moves information between tokens, and then a feed-forward layer."""

from dataclasses import dataclass
from typing import Protocol

from lorakit.backends.protocol import Pass, Rows
from lorakit.base.batch import Batch
from lorakit.models.packing import Packed

NO_CAP = 0.0  # for `Pass.rescale`


@dataclass(slots=True)
class ResidualStream:
    """The state of one forward pass. A layer reads it with `normalized`, and then sets `layer_output`."""

    ops: Pass
    batch: Batch
    hidden: Rows
    output_scale: float
    # Not yet added to `hidden`: the next norm does that, since backends do both in one go.
    layer_output: Rows | None = None
    has_only_output_rows: bool = False
    layer_inputs: Rows | None = None  # with per-layer embeddings, those of all blocks side by side

    def normalized(self, norm: Packed) -> Rows:
        weights, site = norm
        return self.ops.add_norm(self.hidden, self.layer_output, self.output_scale, weights, site)

    def summed(self) -> Rows:
        """`hidden` with the latest output added, for a layer that reads it without a norm."""
        if self.layer_output is not None:
            self.ops.add(self.hidden, self.layer_output, self.output_scale)
            self.layer_output = None
        return self.hidden

    def keep_output_rows(self, rows: Rows) -> Rows:
        """Drop the rows whose results nobody wants, from the stream and from a mixer's `rows`."""
        self.has_only_output_rows = True
        self.hidden = self.ops.select(self.hidden, self.batch.output_rows)
        if self.layer_inputs is not None:
            self.layer_inputs = self.ops.select(self.layer_inputs, self.batch.output_rows)
        return self.ops.select(rows, self.batch.output_rows)


class Mixer(Protocol):
    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        """Gives False, and leaves the stream alone, if its whole block has no work in this batch.

        The last mixer that writes to a cache `is_last`. Once it has, it may call `stream.keep_output_rows`.
        """


class FeedForward(Protocol):
    def forward(self, stream: ResidualStream) -> None: ...


@dataclass(frozen=True, slots=True)
class ThenScaled:
    """A feed-forward layer, after which the whole stream is multiplied by a number."""

    feed_forward: FeedForward
    scale: float

    def forward(self, stream: ResidualStream) -> None:
        self.feed_forward.forward(stream)
        stream.ops.rescale(stream.summed(), self.scale, NO_CAP)


@dataclass(frozen=True, slots=True)
class Block:
    mixer: Mixer
    feed_forward: FeedForward

    def forward(self, stream: ResidualStream, is_last: bool) -> None:
        if self.mixer.forward(stream, is_last):
            self.feed_forward.forward(stream)
