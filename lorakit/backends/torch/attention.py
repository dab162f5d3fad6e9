"""RoPE and attention in plain torch."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from lorakit.backends.indexing import span_rows
from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.suspension import Suspension
from lorakit.base.batch import BatchSpan

# cuDNN builds a plan for each new length, and every step of decoding has a new one.
without_cudnn_attention = Suspension(
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.enable_cudnn_sdp,
)


def rope_turns(
    style: AttentionStyle,
    rotary: torch.Tensor,
    long_rope: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """From positions [rows, 3] and flags [rows] to cosines and sines, each [rows, pairs]."""
    frequencies = torch.where(long_rope[:, None], style.long_frequencies, style.frequencies)
    angles = _pair_positions(style, rotary).float() * frequencies
    cosines = angles.cos() * style.amplitude
    sines = angles.sin() * style.amplitude
    return cosines.contiguous(), sines.contiguous()


def _pair_positions(style: AttentionStyle, rotary: torch.Tensor) -> torch.Tensor:
    """`rotary[:, style.axes]` by slices, since a CUDA graph cannot capture an index that comes from the host."""
    if style.interleaved:
        positions = rotary[:, :1].repeat(1, len(style.frequencies))
        for axis in (1, 2):
            positions[:, axis : 3 * style.sections[axis] : 3] = rotary[:, axis, None]
        return positions
    sections = style.sections or (len(style.frequencies),)
    columns = [rotary[:, index % 3, None].expand(-1, length) for index, length in enumerate(sections)]
    return torch.cat(columns, dim=1)


def query_factors(style: AttentionStyle, positions: torch.Tensor) -> torch.Tensor:
    """What each row's queries are multiplied by, as [rows, 1, 1]."""
    stretches = (positions // style.growth_length).float()
    return (1 + style.query_growth * stretches.log1p())[:, None, None]


def rotate(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Turns element i of each head together with element i + pairs.

    `heads` is [rows, heads, head size].
    """
    pairs = cosines.shape[1]
    cosines = cosines[:, None]
    sines = sines[:, None]
    first, second, unturned = heads.tensor_split([pairs, 2 * pairs], dim=2)
    return torch.cat(
        [first * cosines - second * sines, second * cosines + first * sines, unturned],
        dim=2,
    )


def visible_tokens(distances: torch.Tensor, lookahead: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
    """The mask, from how far each token lies behind each query, and how far ahead each query may see.

    torch's `is_causal` aligns its mask to the first key, which is wrong for a span with a past.
    """
    nearest = -lookahead[..., None] if style.looks_ahead else 0
    reach = style.window or distances.shape[-1]
    return (distances >= nearest) & (distances < reach)


def masked_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    style: AttentionStyle,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Queries, keys and values are each [spans, heads, tokens, head size], and sinks [heads, 1 or queries, 1]."""
    group = queries.shape[1] // keys.shape[1]
    if not style.cap and sinks is None:
        with without_cudnn_attention():
            return functional.scaled_dot_product_attention(
                queries,
                keys,
                values,
                visible,
                scale=style.scale,
                enable_gqa=group > 1,
            )
    keys = keys.repeat_interleave(group, dim=1)
    values = values.repeat_interleave(group, dim=1)
    scores = queries.float() @ keys.mT.float() * style.scale
    if style.cap:
        scores = (scores / style.cap).tanh_().mul_(style.cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    # What a sink leaves to the tokens. It comes first, so that only two tensors of scores live at once.
    share = None if sinks is None else (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    weights = scores.softmax(-1)
    if share is not None:
        weights.mul_(share)
    return weights.to(values.dtype) @ values


def cross_attention(
    rows: torch.Tensor,
    spans: Sequence[BatchSpan],
    layer: int,
    scale: float,
) -> torch.Tensor:
    """Each span's queries, [rows, heads * head size], attend to its image. Other rows get zeros."""
    outputs = torch.zeros_like(rows)
    for own, span in span_rows(spans):
        view = span.image
        if view is None:
            continue
        keys, values = view.memory[layer][:, None, :, view.first : view.stop]
        queries = rows[None, own].unflatten(2, (-1, keys.shape[-1])).transpose(1, 2)
        with without_cudnn_attention():
            mixed = functional.scaled_dot_product_attention(
                queries.to(keys.dtype),
                keys,
                values,
                scale=scale,
                enable_gqa=True,
            )
        outputs[own] = mixed[0].transpose(0, 1).flatten(1)
    return outputs
