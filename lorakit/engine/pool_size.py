"""How many tokens of keys and values the device has room for."""

from dataclasses import replace

import torch

from lorakit.batch import BLOCK_TOKENS, blocks_for
from lorakit.errors import OptionError
from lorakit.kernels import card_memory
from lorakit.kernels.cuda.pages import padded_head_size
from lorakit.machine import available_memory
from lorakit.models.loading import AnyDecoder

# The pool fills with cached prefixes over time, so it must leave room for a notebook's other work.
_SHARE_OF_FREE_MEMORY = 0.25
# Less is left of a card once it holds the weights, and no other program needs it. The rest is for training.
_SHARE_OF_A_FREE_CARD = 0.5
_RESERVE_ON_A_CARD = 2 * 2**30  # for graphs, activations and FlashInfer's workspace
_MOST_CONTEXTS = 64


def free_memory(device: torch.device) -> int:
    return card_memory.free_bytes(device) if device.type == "cuda" else available_memory()


def token_bytes(decoder: AnyDecoder) -> int:
    shape, backend = decoder.cache_shape, decoder.backend
    if backend.name == "cuda":
        shape = replace(shape, head_size=padded_head_size(shape.head_size))
    return shape.token_bytes(backend.dtype)


def default_pool_tokens(decoders: list[AnyDecoder], context_length: int) -> int:
    """For a model and its draft model, which each get a pool of this size."""
    device = decoders[0].backend.device
    share = _SHARE_OF_A_FREE_CARD if device.type == "cuda" else _SHARE_OF_FREE_MEMORY
    affordable = int(share * free_memory(device)) // sum(map(token_bytes, decoders))
    return max(1, blocks_for(min(affordable, _MOST_CONTEXTS * context_length))) * BLOCK_TOKENS


def require_room(decoder: AnyDecoder, tokens: int) -> None:
    """On a CPU untouched pages cost nothing now, but the system would kill the process once they filled."""
    each, free = token_bytes(decoder), free_memory(decoder.backend.device)
    reserve = min(_RESERVE_ON_A_CARD, free // 4) if decoder.backend.device.type == "cuda" else 0
    if tokens * each > free - reserve:
        raise OptionError(
            f"kv_cache_tokens={tokens} needs {tokens * each / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB "
            f"are free. Set it to {(free - reserve) // each} or less."
        )
