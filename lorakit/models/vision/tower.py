"""transformers' vision modules, with their projections on our backend and each request's adapter on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from lorakit.backends.protocol import Backend
from lorakit.base.batch import Terms
from lorakit.lora.base import plain_name
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.packing import Packer, Placed

# The parts of Mllama's language model that see only the image.
_CROSS_ATTENTION = ("cross_attn.k_proj", "cross_attn.v_proj", "cross_attn.k_norm")


@dataclass
class _Current:
    terms: Terms = ()


class _Projection(nn.Module):
    def __init__(self, backend: Backend, placed: Placed, current: _Current) -> None:
        super().__init__()
        self._backend, self._placed, self._current = backend, placed, current

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        matrix, site = self._placed
        outputs = self._backend.project(inputs.flatten(0, -2), matrix, self._current.terms, site)
        return outputs.to(inputs.dtype).view(*inputs.shape[:-1], -1)


class Tower:
    def __init__(self, config: Any, checkpoint: Checkpoint, packer: Packer, backend: Backend) -> None:
        # On a CPU only the packed weights are narrow, as in the decoder.
        self.dtype = torch.float32 if backend.device.type == "cpu" else backend.dtype
        self.torch_bytes = 0
        self._backend = backend
        self._current = _Current()
        self._model = _without_weights(config, self.dtype)
        for path, module in list(self._model.named_modules()):
            if not _sees_images(path):
                continue
            name = plain_name(f"model.{path}")
            if type(module) is nn.Linear:
                parent, _, leaf = name.rpartition(".")
                placed = packer.linear(parent, {leaf: module.out_features}, module.in_features, module.bias is not None)
                self._model.set_submodule(path, _Projection(backend, placed, self._current))
            else:
                self._load(module, name, checkpoint, packer)
        if hasattr(self._model, "text_model"):  # or the model would take its type and device from that
            del self._model.text_model

    @contextmanager
    def adapted(self, terms: Terms) -> Iterator[Any]:
        """transformers' model, under these adapters."""
        self._current.terms, threads = terms, torch.get_num_threads()
        torch.set_num_threads(getattr(self._backend, "threads", threads))
        try:
            with torch.no_grad(), torch.autocast(self._backend.device.type, enabled=False):
                yield self._model
        finally:
            self._current.terms = ()
            torch.set_num_threads(threads)

    def _load(self, module: nn.Module, name: str, checkpoint: Checkpoint, packer: Packer) -> None:
        stored = {
            leaf: checkpoint.read(f"{name}.{leaf}", *empty.shape)
            for leaf, empty in module.named_parameters(recurse=False)
        }
        for leaf, tensor in stored.items():
            setattr(module, leaf, nn.Parameter(tensor.to(self._backend.device, self.dtype), requires_grad=False))
            self.torch_bytes += tensor.numel() * self.dtype.itemsize
        for leaf, buffer in module.named_buffers(recurse=False):
            setattr(module, leaf, buffer.to(self._backend.device))
        if "weight" in stored:
            site = packer.in_torch(name, stored["weight"], stored.get("bias"))
            module.forward = partial(_adapted_forward, self._backend, self._current, site, module.forward, module)


def _adapted_forward(backend: Backend, current: _Current, site: int, forward: Any, module: Any, *inputs: Any) -> Any:
    """For a norm or a convolution whose weight or bias an adapter has saved. No such adapter is in a blend."""
    weight, shift = backend.vectors_at(current.terms[0][0], site) if current.terms else (None, None)
    own = {leaf: parameter.data for leaf, parameter in module.named_parameters(recurse=False)}
    try:
        if weight is not None:
            module.weight.data = weight.to(module.weight)
        if shift is not None:
            module.bias.data = own["bias"] + shift.to(module.bias)
        return forward(*inputs)
    finally:
        for leaf, values in own.items():
            getattr(module, leaf).data = values


def _without_weights(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=dtype, trust_remote_code=False)
    # Buffers are in no checkpoint. Initialising computes them, and does nothing to what has no memory.
    for path, module in model.named_modules():
        if _sees_images(path) and any(True for _ in module.buffers(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    return model.eval()


def _sees_images(path: str) -> bool:
    return not path.startswith(("language_model", "text_model")) or path.endswith(_CROSS_ATTENTION)
