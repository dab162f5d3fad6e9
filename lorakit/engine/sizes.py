"""The sizes that an engine's options leave open, fitted to what its backend says of the device."""

from bisect import bisect_right
from dataclasses import dataclass

from lorakit.backends.devices import gibibytes
from lorakit.backends.protocol import Backend, CacheLayout
from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.base.errors import OptionError
from lorakit.base.options import EngineOptions
from lorakit.engine.cache.costs import CacheCosts, CachePlanner
from lorakit.engine.cache.records import CachePlan
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.loading import AnyDecoder, Model

_MOST_CONTEXTS = 64
# Without keys and values, only the records of blocks take memory: about 50 MB for these.
_MOST_STATE_ONLY_TOKENS = 2**21
_STATE_SHARE = 0.5  # of the caches' default memory
_ADAPTER_SHARE = 0.25  # of free memory
_IMAGE_SHARE = 0.1
_IMAGE_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    """How the memory that the weights and the first adapters have left is shared out."""

    kv_cache_tokens: int
    cache: CachePlan
    draft_cache: CachePlan | None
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

    budget = int(profile.cache_share * free)
    models = [model, draft_model] if draft_model else [model]
    planners = [_planner(each, options, int(_STATE_SHARE * budget / len(models))) for each in models]
    context = model.lengths.context
    kv_cache_tokens = options.kv_cache_tokens or _default_tokens(planners, min(budget, room), context)
    kv_bytes = planners[0].bytes_for(kv_cache_tokens)
    draft_cache = None
    if draft_model:
        draft_tokens = min(kv_cache_tokens, _default_tokens(planners[1:], min(budget, room), context))
        draft_cache = planners[1].plan(draft_tokens)
        if profile.has_own_memory:
            kv_bytes += planners[1].bytes_for(draft_tokens)

    # Checked on a CPU too: untouched pages cost nothing now, but once they filled, the system
    # would kill the process.
    if kv_bytes > room:
        most_tokens = _tokens_that_fit(planners, room, kv_cache_tokens)
        raise _does_not_fit(kv_cache_tokens, kv_bytes, claims, free, most_tokens)

    adapter_bytes = registry.memory.limit
    if profile.has_own_memory and not options.adapter_memory:
        adapter_bytes = min(adapter_bytes, loaded_bytes + room - kv_bytes)
    return MemoryPlan(kv_cache_tokens, planners[0].plan(kv_cache_tokens), draft_cache, adapter_bytes, image_bytes)


def default_adapter_bytes(decoder: AnyDecoder) -> int:
    """Until `plan_memory`, which may lower it."""
    return int(_ADAPTER_SHARE * decoder.backend.free_memory())


def cache_costs(decoder: AnyDecoder) -> CacheCosts:
    return costs_of_layout(decoder.cache_layout, decoder.backend)


def costs_of_layout(layout: CacheLayout, backend: Backend) -> CacheCosts:
    return CacheCosts(
        full_token_bytes=backend.token_bytes(layout.full) if layout.full else 0,
        window_token_bytes=backend.token_bytes(layout.windowed) if layout.windowed else 0,
        window=layout.window if layout.windowed else 0,
        slot_bytes=layout.state.slot_bytes if layout.state else 0,
    )


def max_batch_tokens(decoder: AnyDecoder, options: EngineOptions) -> int:
    return options.max_batch_tokens or decoder.backend.profile.batch_tokens


def max_prompt_logits(decoder: AnyDecoder) -> int:
    """How many prompt positions may have their float32 logits in one step."""
    row_bytes = 4 * decoder.modules.vocabulary_size
    return max(BLOCK_TOKENS, decoder.backend.profile.logit_bytes // row_bytes)


def _planner(model: Model, options: EngineOptions, state_bytes: int) -> CachePlanner:
    decoder = model.decoder
    # A step may overrun its budget, to finish tokens that see each other.
    overrun = model.vision.family.longest_run if model.vision else 0
    return CachePlanner(
        cache_costs(decoder),
        context=model.lengths.context,
        span_tokens=max_batch_tokens(decoder, options) + overrun,
        state_bytes=state_bytes,
        is_resident=decoder.backend.profile.has_own_memory,
    )


def _default_tokens(planners: list[CachePlanner], nbytes: int, context: int) -> int:
    most_tokens = _MOST_CONTEXTS * context
    if not any(planner.costs.kv_bytes(1, 1) for planner in planners):
        most_tokens = min(most_tokens, max(context, _MOST_STATE_ONLY_TOKENS))
    return max(BLOCK_TOKENS, _tokens_that_fit(planners, nbytes, most_tokens))


def _tokens_that_fit(planners: list[CachePlanner], nbytes: int, most_tokens: int) -> int:
    """In whole blocks, with a cache of that size for each planner."""

    def needed_bytes(blocks: int) -> int:
        return sum(planner.bytes_for(blocks * BLOCK_TOKENS) for planner in planners)

    return bisect_right(range(1, blocks_for(most_tokens) + 1), nbytes, key=needed_bytes) * BLOCK_TOKENS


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
