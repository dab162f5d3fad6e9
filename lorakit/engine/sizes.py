"""The sizes that an engine's options leave open, fitted to the device."""

from dataclasses import replace

from lorakit.backends import gpu_memory
from lorakit.backends.cuda.pages import padded_head_size
from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.base.errors import OptionError
from lorakit.base.machine import available_memory
from lorakit.base.options import EngineOptions
from lorakit.models.loading import AnyDecoder, Model

# The pool fills with cached prefixes over time, so it must leave room for a notebook's other work.
_SHARE_OF_FREE_MEMORY = 0.25
# Less is left of a card once it holds the weights, and no other program needs it. The rest is for training.
_SHARE_OF_A_FREE_CARD = 0.5
_RESERVE_ON_A_CARD = 2 * 2**30  # for graphs, activations and FlashInfer's workspace
_MOST_CONTEXTS = 64
_ADAPTER_SHARE, _IMAGE_SHARE = 0.25, 0.1  # of free memory
_IMAGE_CACHE_BYTES = 256 * 2**20


def token_bytes(decoder: AnyDecoder) -> int:
    shape, backend = decoder.cache_shape, decoder.backend
    if backend.name == "cuda":
        shape = replace(shape, head_size=padded_head_size(shape.head_size))
    return shape.token_bytes(backend.dtype)


def default_pool_tokens(decoders: list[AnyDecoder], context_length: int) -> int:
    """For a model and its draft model, which each get a pool of this size."""
    share = _SHARE_OF_A_FREE_CARD if _is_on_a_card(decoders[0]) else _SHARE_OF_FREE_MEMORY
    affordable = int(share * _free_memory(decoders[0])) // sum(map(token_bytes, decoders))
    return max(1, blocks_for(min(affordable, _MOST_CONTEXTS * context_length))) * BLOCK_TOKENS


def require_room(decoder: AnyDecoder, tokens: int) -> None:
    """On a CPU untouched pages cost nothing now, but the system would kill the process once they filled."""
    each, free = token_bytes(decoder), _free_memory(decoder)
    reserve = min(_RESERVE_ON_A_CARD, free // 4) if _is_on_a_card(decoder) else 0
    if tokens * each > free - reserve:
        raise OptionError(
            f"kv_cache_tokens={tokens} needs {tokens * each / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB "
            f"are free. Set it to {(free - reserve) // each} or less."
        )


def default_adapter_bytes(decoder: AnyDecoder) -> int:
    return int(_ADAPTER_SHARE * _free_memory(decoder))


def default_image_bytes(model: Model) -> int:
    if model.vision is None:
        return 0
    affordable = int(_IMAGE_SHARE * _free_memory(model.decoder))
    # Cross-attention holds its images for a whole answer, so there the limit also decides how many run.
    return affordable if model.vision.pins_whole_answer else min(affordable, _IMAGE_CACHE_BYTES)


def batch_tokens(decoder: AnyDecoder, options: EngineOptions) -> int:
    """Enough rows for the device's full multiply rate. More would keep decoding neighbours waiting longer."""
    return options.max_batch_tokens or (2048 if _is_on_a_card(decoder) else 256)


def scored_tokens(decoder: AnyDecoder) -> int:
    """How many prompt positions may have their float32 logits in one step."""
    logit_bytes = (128 if _is_on_a_card(decoder) else 16) * 2**20
    return max(BLOCK_TOKENS, logit_bytes // (4 * decoder.modules.vocabulary_size))


def tiles_per_step(decoder: AnyDecoder) -> int:
    return 1 if decoder.backend.device.type == "cpu" else 8


def _is_on_a_card(decoder: AnyDecoder) -> bool:
    return decoder.backend.device.type == "cuda"


def _free_memory(decoder: AnyDecoder) -> int:
    return gpu_memory.free_bytes(decoder.backend.device) if _is_on_a_card(decoder) else available_memory()
