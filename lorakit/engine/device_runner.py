"""The runner for a card: logits stay there, and only the chosen tokens come back."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from lorakit.backends.choice import give_way
from lorakit.backends.gpu_memory import advice
from lorakit.backends.protocol import Cache
from lorakit.backends.torch.batched import BatchedBackend
from lorakit.base.batch import Batch, blocks_for
from lorakit.base.errors import OptionError, first_line, log
from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.engine.device_sampler import Row, sample
from lorakit.engine.runner import Outcome, Runner, adapter_of, build_batch, ends_verification
from lorakit.engine.sequence import Choice, Span
from lorakit.models.decoder import Decoder
from lorakit.models.loading import AnyDecoder

_CURE = "Free some, or make the engine with lower kv_cache_tokens, max_batch_tokens or adapter_memory."


class DeviceRunner(Runner):
    def __init__(self, decoder: Decoder, cache: Cache, forward: Callable[[Batch], torch.Tensor]) -> None:
        super().__init__(decoder, cache)
        self._forward = forward
        self._device = decoder.backend.device

    def run(self, spans: list[Span]) -> list[Outcome]:
        # By blocks too, so that requests with the same prefix stand together for cascade attention.
        spans = sorted(spans, key=lambda span: (adapter_of(span), span.sequence.blocks))
        batch, rows = build_batch(spans), [_row(span, position) for span in spans for position in span.logit_positions]
        with _guarded(self._device, f"a step of {len(batch.token_ids)} tokens", MemoryError):
            logits = self._forward(batch)
            results = sample(logits, rows) if rows else []
            if not rows and logits.is_cuda:  # nothing was read back, and the next step may be on another stream
                torch.cuda.current_stream(self._device).synchronize()
        outcomes, stop = [], 0
        for span in spans:
            start, stop = stop, stop + len(span.logit_positions)
            outcomes.append(_outcome(span, rows[start:stop], results[start:stop]))
        return outcomes


@contextmanager
def _guarded(device: torch.device, purpose: str, kind: type[Exception]) -> Iterator[None]:
    """A training loop may call from under autocast, which would change the types that the kernels count on."""
    with advice(device, purpose, _CURE, kind), torch.autocast(device.type, enabled=False):
        yield


def _row(span: Span, position: int) -> Row:
    sequence = span.sequence
    depth = position + 1 - len(sequence.tokens)
    return Row(sequence, given=sequence.tokens[position + 1]) if depth < 0 else Row(sequence, span.drafts[:depth])


def _outcome(span: Span, rows: list[Row], results: list[Choice | str]) -> Outcome:
    """Every row was sampled as if the drafts before it were right. Those after the first wrong one are dropped."""
    scores: list[Choice] = []
    choices: list[Choice] = []
    for row, result in zip(rows, results, strict=True):
        if isinstance(result, str):
            return Outcome(span, [], [], error=result)
        (choices if row.given is None else scores).append(result)
        if row.given is None and ends_verification(span, len(row.drafts), result):
            break
    return Outcome(span, scores, choices)


def start_runner(decoder: Decoder, blocks: int, most_rows: int, options: EngineOptions) -> DeviceRunner:
    """If the CUDA backend fails its warm-up, the decoder is left on the reference backend."""
    device = decoder.backend.device
    if decoder.backend.name == "cuda":
        try:
            return _warmed_up(decoder, blocks, most_rows)
        except Exception as error:  # whatever FlashInfer, nvcc or Triton raises
            log.debug("The CUDA backend failed to start", exc_info=True)
            obstacle = f"the CUDA kernels failed at start ({first_line(error)})"
            _require_sound(device, obstacle)
            give_way(options, obstacle)
        decoder.backend = BatchedBackend(device, decoder.backend.dtype)
        gc.collect()  # the first cache has to go before a second fits
    cache = _allocate(decoder, blocks)
    return DeviceRunner(decoder, cache, partial(_logits, decoder, cache))


def _warmed_up(decoder: Decoder, blocks: int, most_rows: int) -> DeviceRunner:
    from lorakit.backends.cuda.backend import CudaBackend
    from lorakit.backends.cuda.cache import CudaCache
    from lorakit.backends.cuda.warm_up import warm_up

    backend, cache = decoder.backend, _allocate(decoder, blocks)
    assert isinstance(backend, CudaBackend)
    assert isinstance(cache, CudaCache)
    with _guarded(backend.device, "the graphs", OptionError):
        return DeviceRunner(decoder, cache, warm_up(backend, decoder.logits, cache, most_rows).forward)


def _allocate(decoder: Decoder, blocks: int) -> Cache:
    with advice(decoder.backend.device, "the K/V cache", _CURE, OptionError):
        return decoder.backend.allocate_cache(decoder.cache_shape, blocks)


def _require_sound(device: torch.device, obstacle: str) -> None:
    """After a kernel has touched memory that is not its own, CUDA refuses all further work in the process."""
    # The first try may only collect the error of a kernel that failed to launch, which is harmless.
    for _ in range(2):
        try:
            torch.ones(1, device=device).add_(1).item()
        except torch.OutOfMemoryError:
            return
        except RuntimeError:
            continue
        return
    raise OptionError(f"The card is unusable, since {obstacle}. Restart Python, and use backend='reference'.")


def _logits(decoder: Decoder, cache: Cache, batch: Batch) -> torch.Tensor:
    values: torch.Tensor = decoder.logits(decoder.backend.begin(batch, cache), batch).values
    return values


def make_runner(decoder: AnyDecoder, pool_tokens: int, options: EngineOptions) -> Runner:
    sizes.require_room(decoder, pool_tokens)
    backend, blocks = decoder.backend, blocks_for(pool_tokens)
    if isinstance(decoder, Decoder) and "cuda" in (backend.name, backend.device.type):
        return start_runner(decoder, blocks, sizes.batch_tokens(decoder, options), options)
    return Runner(decoder, backend.allocate_cache(decoder.cache_shape, blocks))
