"""Cuts the pair that PEFT trains on a whole stack into one for each expert."""

import torch


def by_expert(
    down: torch.Tensor, up: torch.Tensor, experts: int, is_crossed: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """From A, [(expert, rank), inputs], and B, [outputs, (rank, expert)].

    Gives [experts, rank, inputs] and [experts, outputs, rank]. A crossed pair's product is the update's transpose.
    """
    downs = down.unflatten(0, (experts, -1))
    ups = up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    if is_crossed:
        downs, ups = ups.mT, downs.mT
    return downs.contiguous(), ups.contiguous()
