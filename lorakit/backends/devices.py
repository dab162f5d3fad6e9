"""What differs between kinds of device: the sizes that suit them, and their memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from lorakit.base.machine import available_memory

LOWER_THE_SIZES = "Free some, or make the engine with lower kv_cache_tokens, max_batch_tokens or adapter_memory."


@dataclass(frozen=True)
class DeviceProfile:
    # Enough rows for the full multiply rate. More would keep decoding neighbours waiting longer.
    batch_tokens: int
    logit_bytes: int  # what the scores of prompts may take in one step
    tiles_per_step: int  # of images
    cache_share: float  # of free memory, for the KV cache unless its size is given
    reserved_bytes: int  # for a step's own work
    # A GPU's memory has a hard end, so everything that may fill it has to fit together.
    has_own_memory: bool
    # Starting an operation costs more than padding it.
    batches_operations: bool
    survives_fork: bool  # whether a forked process can go on using it


CPU = DeviceProfile(
    batch_tokens=256,
    logit_bytes=16 * 2**20,
    tiles_per_step=1,
    cache_share=0.25,  # cached prefixes fill it over time, and a notebook has other work
    reserved_bytes=0,
    has_own_memory=False,
    batches_operations=False,
    survives_fork=True,
)
GPU = DeviceProfile(
    batch_tokens=2048,
    logit_bytes=128 * 2**20,
    tiles_per_step=8,
    cache_share=0.5,  # little is left beside the weights. The other half is for training
    reserved_bytes=2 * 2**30,  # graphs, activations, sampling and FlashInfer's workspace
    has_own_memory=True,
    batches_operations=True,
    survives_fork=False,
)
# Such as Apple's, which shares the host's memory.
_OTHER_ACCELERATOR = replace(CPU, tiles_per_step=GPU.tiles_per_step, batches_operations=True, survives_fork=False)


def profile_of(device: torch.device) -> DeviceProfile:
    return {"cpu": CPU, "cuda": GPU}.get(device.type, _OTHER_ACCELERATOR)


def free_memory(device: torch.device, profile: DeviceProfile) -> int:
    if not profile.has_own_memory:
        return available_memory()
    torch.cuda.empty_cache()  # what torch keeps for later would count as taken
    free, _ = torch.cuda.mem_get_info(device)
    return free


def gibibytes(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


@contextmanager
def explain_out_of_memory(
    device: torch.device,
    profile: DeviceProfile,
    purpose: str,
    cure: str,
    error_type: Callable[[str], Exception],
) -> Iterator[None]:
    """Turns torch's error into one that says who holds how much, and what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        usage = _describe_usage(device) if profile.has_own_memory else ""
        message = f"{device} has no memory for {purpose}. {usage}{cure}"
        # The traceback would keep the tensors of the failed attempt alive in a notebook.
        raise error_type(message) from error.with_traceback(None)


def _describe_usage(device: torch.device) -> str:
    free, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.memory_reserved(device)
    return (
        f"Of its {gibibytes(total)}, torch holds {gibibytes(own)} in this process, "
        f"{gibibytes(total - own - free)} is taken otherwise and {gibibytes(free)} is free. "
    )
