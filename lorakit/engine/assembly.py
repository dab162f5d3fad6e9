"""Builds the parts of an engine, with the sizes that its options leave open fitted to the machine."""

from dataclasses import dataclass

import torch

from lorakit.batch import BLOCK_TOKENS, blocks_for
from lorakit.config import DEFAULT_MODEL, EngineOptions, Source
from lorakit.engine.blocks import BlockPool
from lorakit.engine.driver import Driver
from lorakit.engine.intake import Intake
from lorakit.engine.reporter import Reporter
from lorakit.engine.runner import Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.stepper import Stepper
from lorakit.errors import OptionError
from lorakit.hooks import Hooks
from lorakit.kernels.backend import Cache
from lorakit.lora.base import Base
from lorakit.lora.config import read_config
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.source import find_files
from lorakit.machine import available_memory
from lorakit.models.decoder import Decoder
from lorakit.models.loading import Model, load_model

# Larger steps are no faster for each token on a CPU, and keep decoding neighbours waiting longer.
_DEFAULT_BATCH_TOKENS = 256
# The pool fills with cached prefixes over time, so it must leave room for a notebook's other work.
_POOL_SHARE_OF_FREE_MEMORY = 0.25
_MOST_CONTEXTS_IN_POOL = 64
_SCORED_LOGIT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Parts:
    model: Model
    intake: Intake
    driver: Driver


def assemble(source: Source | None, options: EngineOptions) -> Parts:
    # A mistyped adapter should be reported before a long download, not after it.
    directory = None if options.adapter_dir is None else AdapterDirectory(options.adapter_dir)
    bases = {read_config(find_files(adapter).config).base_name for adapter in options.adapters.values()}
    model = load_model(_implied_model(bases) if source is None else source, options)
    decoder, spec = model.decoder, model.decoder.spec

    reporter = Reporter(Hooks())
    registry = AdapterRegistry(decoder.backend, Base(model.name, spec.targets()), directory, reporter.hooks)
    for name, adapter in options.adapters.items():
        registry.load(name, adapter)

    context_length = options.max_model_len or spec.context_length
    pool_tokens = options.kv_cache_tokens or _default_pool_tokens(decoder, context_length)
    scheduler = Scheduler(
        BlockPool(blocks_for(pool_tokens)),
        reporter,
        max_batch_tokens=options.max_batch_tokens or _DEFAULT_BATCH_TOKENS,
        max_scored_tokens=max(BLOCK_TOKENS, _SCORED_LOGIT_BYTES // (4 * spec.vocabulary_size)),
        prefix_caching=options.prefix_caching,
    )
    runner = Runner(decoder, _allocate_cache(decoder, pool_tokens))
    intake = Intake(model.tokenizer, registry, model.end_tokens, spec.vocabulary_size, context_length, pool_tokens)
    return Parts(model, intake, Driver(Stepper(scheduler, runner, reporter)))


def _implied_model(bases: set[str | None]) -> str:
    if not bases:
        return DEFAULT_MODEL
    named = sorted(filter(None, bases))
    if len(named) != 1:
        found = f"several: {', '.join(named)}" if named else "none"
        raise OptionError(f"Say which model to load. The adapters must name one base, and they name {found}.")
    return named[0]


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()


def _default_pool_tokens(decoder: Decoder, context_length: int) -> int:
    token_bytes = decoder.spec.cache_shape.token_bytes(decoder.backend.dtype)
    affordable = int(_POOL_SHARE_OF_FREE_MEMORY * _free_memory(decoder.backend.device)) // token_bytes
    return max(1, blocks_for(min(affordable, _MOST_CONTEXTS_IN_POOL * context_length))) * BLOCK_TOKENS


def _allocate_cache(decoder: Decoder, tokens: int) -> Cache:
    backend, shape = decoder.backend, decoder.spec.cache_shape
    token_bytes, free = shape.token_bytes(backend.dtype), _free_memory(backend.device)
    # Untouched pages cost nothing now, but the system would kill the process once they filled.
    if tokens * token_bytes > free:
        raise OptionError(
            f"kv_cache_tokens={tokens} needs {tokens * token_bytes / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB "
            f"are free. Set it to {free // token_bytes} or less."
        )
    return backend.allocate_cache(shape, blocks_for(tokens))
