"""Adds a tower's features to the rows of images, after one of the first blocks."""

from dataclasses import dataclass

import torch

from lorakit.models.layers.block import FeedForward, ResidualStream


@dataclass(frozen=True)
class WithImageFeatures:
    """Each row of an image is its embedding, and then the features for block 0, block 1 and so on."""

    feed_forward: FeedForward
    block_index: int
    hidden_size: int

    def forward(self, stream: ResidualStream) -> None:
        self.feed_forward.forward(stream)
        features = self._features(stream)
        if features is None or len(features) == 0:
            return
        ops = stream.ops
        added = ops.select(stream.layer_output, range(len(features)))  # a copy, to have rows of that shape
        ops.overwrite(added, 0, features)
        ops.add(stream.layer_output, added, 1.0)

    def _features(self, stream: ResidualStream) -> torch.Tensor | None:
        """For each row of the stream. Those of text are zero."""
        batch = stream.batch
        first_column = (1 + self.block_index) * self.hidden_size
        if not batch.image_rows or first_column >= batch.image_rows[0][1].shape[1]:
            return None
        features: torch.Tensor = batch.image_rows[0][1].new_zeros(len(batch.token_ids), self.hidden_size)
        for first_row, values in batch.image_rows:
            features[first_row : first_row + len(values)] = values.narrow(1, first_column, self.hidden_size)
        return features[list(batch.output_rows)] if stream.has_only_output_rows else features
