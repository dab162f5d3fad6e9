"""A transformers model behind the interface of lorakit's decoder."""

from typing import Any

import torch

from lorakit.backends.protocol import CacheLayout, CacheSizes
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.operations import TorchPass, TorchRows
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch
from lorakit.base.errors import first_line, log
from lorakit.lora.base import plain_name
from lorakit.models.foreign.layers import Layers, widened
from lorakit.models.foreign.own_cache import OwnCacheRunner
from lorakit.models.foreign.paged import PagedRunner
from lorakit.models.foreign.probe import Probe
from lorakit.models.formats.in_transformers import weight_bytes_of

_LOSSES = {
    "chunks": "",
    "single tokens": " A prompt is computed in one step, while other requests wait.",
    "nothing": " transformers has no cache for it that gives the right answer, so each token computes the whole text.",
}


class _BackendWithoutCache(ReferenceBackend):
    """For a model on its own cache, whose layout only says how much memory that takes."""

    def allocate_cache(self, layout: CacheLayout, sizes: CacheSizes) -> TorchCache:
        return TorchCache(self.device)


class ForeignDecoder:
    def __init__(self, model: Any, backend: ReferenceBackend, context: int) -> None:
        layers = Layers(model, backend.device)
        probe = Probe(layers)
        self.backend = backend
        self.modules = layers.modules
        self.weight_bytes = weight_bytes_of(model)
        self.tensors = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
        self._runner: PagedRunner | OwnCacheRunner
        try:
            self._runner = PagedRunner(layers, backend, probe, context)
        except Exception as error:  # each model fails in its own way on attention that it does not expect
            log.debug("A paged cache cannot serve this model: %s", first_line(error))
            probe.require_causal()
            self._runner = OwnCacheRunner(layers, probe)
            self.backend = _BackendWithoutCache(backend.device, backend.dtype)
        self.cache_layout = self._runner.cache_layout

    @property
    def has_own_cache(self) -> bool:
        return isinstance(self._runner, OwnCacheRunner)

    def describe_losses(self) -> str:
        """Sentences on what it loses beside speed, or nothing."""
        if not isinstance(self._runner, OwnCacheRunner):
            return ""
        return (
            " The paged KV cache cannot serve it, so requests are computed one by one, "
            f"without prefix caching or speculation.{_LOSSES[self._runner.continuation.takes]}"
        )

    def logits(self, ops: TorchPass, batch: Batch) -> TorchRows:
        logits, _ = self.logits_and_hidden(ops, batch)
        return logits

    def logits_and_hidden(self, ops: TorchPass, batch: Batch) -> tuple[TorchRows, TorchRows]:
        passes = list(self._runner.run(ops, batch))
        # An adapter's own tokens make the logits of its pass wider.
        width = max([self.modules.vocabulary_size, *(each.logits.shape[1] for each in passes)])
        logits = [torch.empty(0, width, device=self.backend.device), *(widened(each.logits, width) for each in passes)]
        hidden = [torch.empty(0, device=self.backend.device), *(each.hidden for each in passes)]
        return (
            TorchRows(torch.cat(logits), [ops.terms[row] for row in batch.logit_rows]),
            TorchRows(torch.cat(hidden), [ops.terms[row] for row in batch.hidden_rows]),
        )
