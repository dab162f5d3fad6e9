"""How much of a card's memory is free, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()  # what torch keeps for later would count as taken
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def advice(device: torch.device, purpose: str, cure: str, kind: type[Exception]) -> Iterator[None]:
    """Turns torch's error into one of this kind."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        (free, total), own = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
        figures = [f"{each / 2**30:.1f} GiB" for each in (total, own, total - own - free, free)]
        state = "Of its {}, torch holds {} in this process, {} is taken otherwise and {} is free.".format(*figures)
        # Without its traceback, which would keep the tensors of the failed attempt alive in a notebook.
        raise kind(f"{device} has no memory for {purpose}. {state} {cure}") from error.with_traceback(None)
