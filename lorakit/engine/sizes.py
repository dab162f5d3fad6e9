"""The sizes that an engine's options leave open, fitted to what its backend says of the device."""

from dataclasses import dataclass

from lorakit.backends.devices import gibibytes
from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.base.errors import OptionError
from lorakit.base.options import EngineOptions
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.loading import AnyDecoder, Model

_MOST_CONTEXTS = 64
_ADAPTER_SHARE = 0.25  # of free memory
_IMAGE_SHARE = 0.1
_IMAGE_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    """How the memory that the weights and the first adapters have left is shared out."""

    kv_cache_tokens: int
    draft_cache_tokens: int
    adapter_bytes: int
    image_bytes: int


def plan_memory(
    model: Model,
    draft_model: Model | None,
    options: EngineOptions,
    registry: AdapterRegistry,
) -> MemoryPlan:
    """Sizes that were given are checked against each other, and the others take what is left."""
    backend = model.decoder.backend
    profile = backend.profile
    free = backend.free_memory()
    usable = free - min(profile.reserved_bytes, free // 4)
    image_bytes = options.image_cache_memory or _default_image_bytes(model, free)
    loaded_bytes = sum(weights.nbytes for weights in registry.resident() if weights.reload)

    # What the other caches may yet take, by option. On a CPU they are bounds that need not be
    # reached, and users may set them beyond the machine's memory.
    claims = {}
    if profile.has_own_memory and options.adapter_memory:
        claims["adapter_memory"] = max(0, options.adapter_memory - loaded_bytes)
    if profile.has_own_memory and model.vision:
        claims["image_cache_memory"] = image_bytes
    room = usable - sum(claims.values())

    bytes_per_token = token_bytes(model.decoder)
    draft_bytes_per_token = token_bytes(draft_model.decoder) if draft_model else 0
    budget = int(profile.cache_share * free)
    context = model.lengths.context
    kv_cache_tokens = options.kv_cache_tokens or _default_tokens(
        budget,
        room,
        bytes_per_token + draft_bytes_per_token,
        context,
    )
    draft_cache_tokens = 0
    if draft_model:
        affordable = _default_tokens(budget, room, draft_bytes_per_token, context)
        draft_cache_tokens = min(kv_cache_tokens, affordable)

    # Checked on a CPU too: untouched pages cost nothing now, but once they filled, the system
    # would kill the process.
    kv_bytes = kv_cache_tokens * bytes_per_token
    if profile.has_own_memory:
        kv_bytes += draft_cache_tokens * draft_bytes_per_token
    if kv_bytes > room:
        most_tokens = room // (bytes_per_token + draft_bytes_per_token)
        raise _does_not_fit(kv_cache_tokens, kv_bytes, claims, free, most_tokens)

    adapter_bytes = registry.memory.limit
    if profile.has_own_memory and not options.adapter_memory:
        adapter_bytes = min(adapter_bytes, loaded_bytes + room - kv_bytes)
    return MemoryPlan(kv_cache_tokens, draft_cache_tokens, adapter_bytes, image_bytes)


def default_adapter_bytes(decoder: AnyDecoder) -> int:
    """Until `plan_memory`, which may lower it."""
    return int(_ADAPTER_SHARE * decoder.backend.free_memory())


def token_bytes(decoder: AnyDecoder) -> int:
    layout = decoder.cache_layout
    return sum(decoder.backend.token_bytes(group) for group in (layout.full, layout.windowed) if group)


def max_batch_tokens(decoder: AnyDecoder, options: EngineOptions) -> int:
    return options.max_batch_tokens or decoder.backend.profile.batch_tokens


def max_prompt_logits(decoder: AnyDecoder) -> int:
    """How many prompt positions may have their float32 logits in one step."""
    row_bytes = 4 * decoder.modules.vocabulary_size
    return max(BLOCK_TOKENS, decoder.backend.profile.logit_bytes // row_bytes)


def _default_tokens(budget: int, room: int, bytes_per_token: int, context: int) -> int:
    wanted_blocks = blocks_for(min(budget // bytes_per_token, _MOST_CONTEXTS * context))
    fitting_blocks = room // (bytes_per_token * BLOCK_TOKENS)
    return max(1, min(wanted_blocks, fitting_blocks)) * BLOCK_TOKENS


def _default_image_bytes(model: Model, free: int) -> int:
    if model.vision is None:
        return 0
    affordable = int(_IMAGE_SHARE * free)
    if model.vision.pins_whole_answer:  # then the limit also decides how many requests run
        return affordable
    return min(affordable, _IMAGE_CACHE_BYTES)


def _does_not_fit(
    tokens: int,
    nbytes: int,
    claims: dict[str, int],
    free: int,
    most_tokens: int,
) -> OptionError:
    needs = [f"kv_cache_tokens={tokens} needs {gibibytes(nbytes)}"]
    needs += [f"{option} another {gibibytes(claimed)}" for option, claimed in claims.items()]
    cures = [f"lower {option}" for option in claims]
    if most_tokens >= BLOCK_TOKENS:
        cures.insert(0, f"set kv_cache_tokens to {most_tokens} or less")
    cure = ", or ".join(cures) or "free some memory"
    return OptionError(f"{', '.join(needs)}, and {gibibytes(free)} are free. {cure.capitalize()}.")
