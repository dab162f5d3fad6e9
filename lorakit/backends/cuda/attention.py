"""Paged attention on FlashInfer, planned once a step for each kind of layer.

One wrapper serves prompts, decoding and verification. FlashInfer's own decode wrapper runs the same kernel for any
query group size, but cannot take the ragged rows of drafts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache, PagedGroup
from lorakit.backends.cuda.pages import Cascade, Reader, page_table, readers_of, window_readers_of
from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.transfer import send
from lorakit.base.batch import BLOCK_TOKENS, BatchSpan

# FlashInfer merges two levels with one program a row, whose 1024 threads take 8 elements each.
_MOST_MERGED_ELEMENTS = 8192


class _LayerKind(NamedTuple):
    """What a plan fixes."""

    query_heads: int
    scale: float
    window: int
    cap: float


class PagedAttention:
    """For a bucket, every step's plan goes into the same buffers, which is what a graph needs."""

    def __init__(self, cache: CudaCache, bucket: Bucket | None) -> None:
        self._cache = cache
        self._bucket = bucket
        self._own: dict[_LayerKind, _Level] = {}
        self._shared: dict[_LayerKind, _Level] = {}
        self._spans: Sequence[BatchSpan] = ()
        self._cascade: Cascade | None = None

    @property
    def can_cascade(self) -> bool:
        return any(map(self._can_cascade, self._own))

    def plan(self, spans: Sequence[BatchSpan], cascade: Cascade | None) -> None:
        """A kind of layer that has not run yet is planned when it does."""
        # Without their adapters and images, which must not outlive the step.
        self._spans = [
            BatchSpan(each.rows, each.first_position, each.blocks, window_blocks=each.window_blocks) for each in spans
        ]
        self._cascade = cascade
        for kind in list(self._own):
            self._plan(kind)

    def run(
        self,
        queries: torch.Tensor,
        layer: int,
        style: AttentionStyle,
        is_shared: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[rows, heads, padded head size] to the same.

        The rows' own keys and values are in the cache already.
        """
        kind = _LayerKind(queries.shape[1], style.scale, style.window, style.cap)
        keys, values = self._cache.group(style.window).pages[layer]
        if kind not in self._own:
            self._plan(kind)
        arguments = {"q": queries, "paged_kv_cache": (keys, values)}
        out = torch.empty_like(queries)
        cascades = self._cascade is not None and self._can_cascade(kind)
        if not cascades and sinks is None:
            self._own[kind].wrapper.run(**arguments, out=out)
            return out
        # For each row and head, the logarithm in base 2 of the softmax's denominator.
        _, sums = self._own[kind].wrapper.run(**arguments, out=out, return_lse=True)
        if cascades:
            shared = torch.empty_like(out)
            _, shared_sums = self._shared[kind].wrapper.run(**arguments, out=shared, return_lse=True)
            merge = self._cache.gpu.flashinfer.merge_state_in_place
            merge(v=out, s=sums, v_other=shared, s_other=shared_sums, mask=is_shared)
        if sinks is not None:  # a sink only adds to that denominator
            out.mul_((sums * math.log(2) - sinks).sigmoid_()[..., None])
        return out

    def _can_cascade(self, kind: _LayerKind) -> bool:
        if kind.window:  # its edge lies elsewhere for each row, and the shared level has no mask
            return False
        return kind.query_heads * self._cache.group(kind.window).pages.shape[-1] <= _MOST_MERGED_ELEMENTS

    def _plan(self, kind: _LayerKind) -> None:
        bucket = self._bucket
        cascade = self._cascade if self._can_cascade(kind) else None
        group = self._cache.group(kind.window)
        if kind not in self._own:
            self._own[kind] = _Level(group, kind, bucket, is_own=True)
        if kind.window:
            self._own[kind].plan(window_readers_of(self._spans, kind.window))
        elif not cascade:
            self._own[kind].plan(readers_of(self._spans))
        else:
            self._own[kind].plan(cascade.own)
            if kind not in self._shared:
                self._shared[kind] = _Level(group, kind, bucket, is_own=False)
            self._shared[kind].plan(cascade.shared)


class _Level:
    """One FlashInfer wrapper, for the spans' own pasts or for their shared prefixes.

    FlashInfer's cascade wrapper is two of these, but cannot be held to the offline `fa2` kernels.
    """

    def __init__(self, group: PagedGroup, kind: _LayerKind, bucket: Bucket | None, is_own: bool) -> None:
        self._group = group
        self._kind = kind
        self._is_own = is_own
        self._readers = 0
        fixed: dict[str, Any] = {}
        if bucket:
            self._readers = bucket.rows if is_own else bucket.shared_readers
            sizes = {
                "qo_indptr_buf": self._readers + 1,
                "paged_kv_indptr_buf": self._readers + 1,
                "paged_kv_indices_buf": bucket.pages,
                "paged_kv_last_page_len_buf": self._readers,
            }
            fixed = {name: group.pages.new_zeros(size, dtype=torch.int32) for name, size in sizes.items()}
        self.wrapper = group.gpu.flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            float_workspace_buffer=group.workspace(kind.query_heads),
            kv_layout="NHD",
            backend="fa2",
            use_cuda_graph=bucket is not None,
            **fixed,
        )

    def plan(self, readers: Sequence[Reader]) -> None:
        kind = self._kind
        pages = self._group.pages
        table = page_table(readers, self._group.scratch_block, self._readers)
        # The planner reads three of these on the host. A copy of the fourth would make it wait.
        self.wrapper.plan(
            qo_indptr=torch.from_numpy(table.row_starts),
            paged_kv_indptr=torch.from_numpy(table.page_starts),
            paged_kv_indices=send(table.pages, pages.device),
            paged_kv_last_page_len=torch.from_numpy(table.last_page_tokens),
            max_token_per_sequence=max(reader.rows for reader in readers),
            num_qo_heads=kind.query_heads,
            num_kv_heads=pages.shape[-2],
            head_dim_qk=pages.shape[-1],
            page_size=BLOCK_TOKENS,
            causal=self._is_own,
            sm_scale=kind.scale,
            window_left=kind.window - 1,
            logits_soft_cap=kind.cap,
            q_data_type=pages.dtype,
            kv_data_type=pages.dtype,
        )
