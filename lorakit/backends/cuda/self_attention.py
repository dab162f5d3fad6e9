"""All of a layer's attention between its projections: RoPE, the write to the cache, and the mixing of values."""

from functools import cached_property

import numpy as np
import torch

from lorakit.backends.cuda import row_kernels
from lorakit.backends.cuda.inputs import StepInputs
from lorakit.backends.indexing import span_rows
from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.torch.attention import query_factors, rope_turns
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch


class StepAttention:
    """For all the layers of one pass, which share what depends only on their style."""

    def __init__(self, inputs: StepInputs) -> None:
        self._inputs = inputs
        self._cache = inputs.buffers.cache
        self._turns: dict[AttentionStyle, tuple[torch.Tensor, torch.Tensor]] = {}
        self._query_factors: dict[AttentionStyle, torch.Tensor] = {}
        self._has_bidirectional_spans = any(span.bidirectional for span in inputs.batch.spans)

    def run(
        self,
        rows: torch.Tensor,
        layer: int,
        style: AttentionStyle,
        sinks: torch.Tensor | None,
        has_keys: bool,
    ) -> torch.Tensor:
        """`rows` are queries, followed by keys and values if they have any. Gives [rows, heads * head size]."""
        inputs = self._inputs
        group = self._cache.group(style.window)
        head_size = group.shape.head_size
        if style not in self._turns:
            self._turns[style] = rope_turns(style, inputs.rotary.T, inputs.long_rope)
        slots = inputs.slots[1 if style.window else 0]
        heads = rows.unflatten(1, (-1, head_size))
        queries = row_kernels.rotate_and_store(heads, *self._turns[style], slots, group.pages[layer], has_keys)
        if style.query_growth:
            if style not in self._query_factors:
                self._query_factors[style] = query_factors(style, inputs.positions)
            queries.mul_(self._query_factors[style])

        with self._cache.gpu.current():
            padded = inputs.buffers.attention.run(queries, layer, style, inputs.is_shared, sinks)
        mixed = padded[..., :head_size]
        if style.looks_ahead and self._has_bidirectional_spans:
            # An image's rows attend again, in plain torch, since FlashInfer's plan has one mask for all.
            own, plain = self._bidirectional
            keys, values = group.slots[layer][:, slots[own]]
            mixed[own] = plain.attend(queries[own, :, :head_size], keys, values, layer, style, sinks)
        return mixed.flatten(1).contiguous()

    @cached_property
    def _bidirectional(self) -> tuple[torch.Tensor, BatchedPass]:
        """The rows of such spans, and a pass over those alone."""
        found = [(rows, span) for rows, span in span_rows(self._inputs.batch.spans) if span.bidirectional]
        indices = np.concatenate([np.arange(rows.start, rows.stop) for rows, _ in found])
        batch = Batch((0,) * len(indices), tuple(span for _, span in found), ())
        return send(indices, self._cache.gpu.device), BatchedPass(batch, self._cache.for_torch())
