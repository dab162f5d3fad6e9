"""Triton kernels for the work between the matrix products.

They compute in float32, whatever they read and write.
"""

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.launching import launch

# Short rows are taken several at a time, until a program has about this many elements.
_PROGRAM_ELEMENTS = 2048


def add_norm(
    hidden: torch.Tensor,
    update: torch.Tensor | None,
    scale: float,
    weight: torch.Tensor,
    epsilon: float,
    out: torch.Tensor,
) -> None:
    """Add scale * update to `hidden`, and write the RMS norm of each run of len(weight) columns to `out`.

    All three are [rows, columns] with the same strides, and `out` may be `hidden`.
    """
    size = len(weight)
    heads = hidden.shape[1] // size
    block = triton.next_power_of_2(size)
    runs = len(hidden) * heads
    at_once = max(1, _PROGRAM_ELEMENTS // block)
    launch(
        _add_norm,
        (triton.cdiv(runs, at_once),),
        *(hidden, update, weight, out, runs, hidden.stride(0), float(scale), float(epsilon)),
        heads=heads,
        size=size,
        block=block,
        at_once=at_once,
        num_warps=8 if block > _PROGRAM_ELEMENTS else 4,
    )


def gated_activation(
    values: torch.Tensor,
    is_silu: bool,
    is_interleaved: bool = False,
    clamp: tuple[float, float] | None = None,
) -> torch.Tensor:
    """[rows, 2 * width] to [rows, width]. The other activation is GELU by tanh.

    The last two arguments are those of an `ExpertsStyle`.
    """
    limit, alpha = map(float, clamp) if clamp else (None, None)
    width = values.shape[1] // 2
    out = values.new_empty(len(values), width)
    grid = (triton.cdiv(out.numel(), _PROGRAM_ELEMENTS),)
    launch(
        _gated_activation,
        grid,
        values,
        out,
        len(out),
        width=width,
        is_silu=is_silu,
        is_interleaved=is_interleaved,
        limit=limit,
        alpha=alpha,
        block=_PROGRAM_ELEMENTS,
    )
    return out


def rotate_and_store(
    heads: torch.Tensor,
    cosines: torch.Tensor,
    sines: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
    has_keys: bool = True,
) -> torch.Tensor:
    """Turn queries and keys by RoPE, write keys and values to their slots, and give the queries. All are padded.

    heads: [rows, query heads + 2 * kv heads, head size]. cosines, sines: [rows, pairs].
    cache: [2, blocks, block tokens, kv heads, padded size]. Without `has_keys`, there are only queries.
    """
    rows, count, size = heads.shape
    kv_heads = cache.shape[-2] if has_keys else 0
    padded = cache.shape[-1]
    queries = cache.new_empty(rows, count - 2 * kv_heads, padded)
    at_once = _PROGRAM_ELEMENTS // padded
    launch(
        _rotate_and_store,
        (triton.cdiv(rows * count, at_once),),
        *(heads, cosines, sines, slots, queries, cache[0], cache[1], rows),
        query_heads=queries.shape[1],
        kv_heads=kv_heads,
        size=size,
        padded=padded,
        pairs=cosines.shape[1],
        at_once=at_once,
    )
    return queries


# Left to itself, Triton would compile again, in the middle of serving, for a count of 1 or a
# multiple of 16.
@triton.jit(do_not_specialize=["runs"])
def _add_norm(
    hidden, update, weight, out, runs, stride, scale, epsilon,
    heads: tl.constexpr, size: tl.constexpr, block: tl.constexpr, at_once: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)[:, None]
    column = tl.arange(0, block)[None, :]
    places = run // heads * stride + run % heads * size + column
    inside = (run < runs) & (column < size)
    values = tl.load(hidden + places, inside, 0.0).to(tl.float32)
    if update is not None:
        values += scale * tl.load(update + places, inside, 0.0).to(tl.float32)
        tl.store(hidden + places, values, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / size + epsilon)
    tl.store(out + places, values * factor * tl.load(weight + column, column < size, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_activation(
    values, out, rows, width: tl.constexpr, is_silu: tl.constexpr, is_interleaved: tl.constexpr,
    limit: tl.constexpr, alpha: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = index < rows.to(tl.int64) * width
    if is_interleaved:
        place = tl.program_id(0).to(tl.int64) * (2 * block) + tl.arange(0, 2 * block)
        both = tl.load(values + place, place < rows.to(tl.int64) * (2 * width), 0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(both, (block, 2)))
    else:
        gates = values + index // width * (2 * width) + index % width
        gate = tl.load(gates, inside, 0.0).to(tl.float32)
        up = tl.load(gates + width, inside, 0.0).to(tl.float32)
    if limit is not None:
        # Unlike a GPU's minimum and maximum, these keep a NaN.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        logit = alpha * gate
    elif is_silu:
        logit = gate
    else:
        # (1 + tanh(x)) / 2 is sigmoid(2x), and the constant is 2 * sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + index, gate * tl.sigmoid(logit) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate_and_store(
    heads, cosines, sines, slots, queries, keys, values, rows,
    query_heads: tl.constexpr, kv_heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr,
    pairs: tl.constexpr, at_once: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)[:, None]
    row = run // (query_heads + 2 * kv_heads)
    head = run % (query_heads + 2 * kv_heads)
    column = tl.arange(0, padded)[None, :]
    inside = row < rows
    is_query = head < query_heads
    is_value = head >= query_heads + kv_heads

    # Element i pairs with i + pairs. What does not turn has a cosine of 1 and a sine of 0.
    turns = inside & ~is_value & (column < 2 * pairs)
    is_first = column < pairs
    angle = row * pairs + tl.where(is_first, column, column - pairs)
    own = tl.load(heads + run * size + column, inside & (column < size), 0.0).to(tl.float32)
    partner_column = tl.where(is_first, column + pairs, column - pairs)
    partner = tl.load(heads + run * size + partner_column, turns, 0.0).to(tl.float32)
    cosine = tl.load(cosines + angle, turns, 1.0)
    sine = tl.load(sines + angle, turns, 0.0)
    turned = own * cosine + partner * tl.where(is_first, -sine, sine)

    cached = (tl.load(slots + row, inside, 0) * kv_heads + head - query_heads) * padded + column
    tl.store(queries + (row * query_heads + head) * padded + column, turned, inside & is_query)
    tl.store(keys + cached, turned, inside & ~is_query & ~is_value)
    tl.store(values + cached - kv_heads * padded, turned, inside & is_value)
