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
    sections = style.sections or (len(style.frequencies),)
    # By slices, since a CUDA graph cannot capture an index that comes from the host.
    columns = [rotary[:, index % 3, None].expand(-1, length) for index, length in enumerate(sections)]
    frequencies = torch.where(long_rope[:, None], style.long_frequencies, style.frequencies)
    angles = torch.cat(columns, dim=1).float() * frequencies
    cosines = angles.cos() * style.amplitude
    sines = angles.sin() * style.amplitude
    return cosines.contiguous(), sines.contiguous()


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


def visible_tokens(distances: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
    """The mask, from how far each token lies behind each query.

    torch's `is_causal` aligns its mask to the first key, which is wrong for a span with a past.
    """
    reach = style.window or distances.shape[-1]
    return (distances >= 0) & (distances < reach)


def masked_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    style: AttentionStyle,
) -> torch.Tensor:
    """Queries, keys and values are each [spans, heads, tokens, head size]."""
    group = queries.shape[1] // keys.shape[1]
    if not style.cap:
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
    scores = (scores / style.cap).tanh() * style.cap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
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
