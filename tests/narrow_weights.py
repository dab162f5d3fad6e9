"""Random quantised matrices, in every layout that a backend is handed."""

import torch

from lorakit.backends.narrow import AffineWeights, CodebookWeights, Float8Weights, join_nibbles

KINDS = ("codebook", "affine4", "affine8", "ordered4", "ordered8", "float8")


def random_weights(kind, outputs, inputs, group_size, seed=0):
    """Weights of about unit size."""
    chance = torch.Generator().manual_seed(seed)
    group_size = min(group_size, inputs)
    groups = -(-inputs // group_size)
    scales = torch.rand(outputs, groups, generator=chance) + 0.25
    common = {"inputs": inputs, "group_size": group_size}
    if kind == "float8":
        values = (torch.randn(outputs, inputs, generator=chance) * 100).clamp(-448, 448)
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
        return Float8Weights(codes=codes, scales=scales / 100, **common)
    bits = 8 if kind.endswith("8") else 4
    codes = torch.randint(2**bits, (outputs, inputs), generator=chance, dtype=torch.uint8)
    if bits == 4:
        codes = join_nibbles(codes)
    if kind == "codebook":
        values = torch.rand(16, generator=chance) * 2 - 1
        return CodebookWeights(codes=codes, scales=scales, values=values, **common)
    zeros = torch.randint(2**bits, (outputs, groups), generator=chance, dtype=torch.uint8)
    order = torch.randperm(inputs, generator=chance) if kind.startswith("ordered") else None
    scales /= 2 ** (bits - 1)
    return AffineWeights(bits=bits, codes=codes, scales=scales, zeros=zeros, order=order, **common)
