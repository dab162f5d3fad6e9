"""transformers' vision modules, with their layers or their projections on our backend, and adapters on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from lorakit.backends.protocol import Backend, Encoding
from lorakit.backends.torch.attention import without_cudnn_attention
from lorakit.base.batch import Terms
from lorakit.base.errors import Detail, ModelError, first_line
from lorakit.lora.base import BARE_MATRIX, plain_name
from lorakit.models.packing import Packed, Packer
from lorakit.models.vision.encoder_layer import EncoderLayer, is_encoder_layer
from lorakit.models.vision.families.base import VisionFamily

_LANGUAGE_MODELS = ("language_model", "text_model")


@dataclass
class _ActiveAdapters:
    """Those of the tile being encoded. The modules share this, and hold no cycle with the tower."""

    terms: Terms = ()


class _Projection(nn.Module):
    def __init__(self, backend: Backend, packed: Packed, active: _ActiveAdapters, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # some towers ask it what type their inputs should have
        self._backend = backend
        self._packed = packed
        self._active = active

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        matrix, site = self._packed
        outputs = self._backend.project(inputs.flatten(0, -2), matrix, self._active.terms, site)
        return outputs.to(inputs.dtype).view(*inputs.shape[:-1], -1)


class Tower:
    """Holds all that acts on images: the parts beside the language model, and the family's `image_modules`."""

    def __init__(self, config: Any, family: VisionFamily, packer: Packer) -> None:
        self._backend = packer.backend
        self._active = _ActiveAdapters()
        # On a CPU only the packed weights are narrow, as in the decoder.
        self.dtype = torch.float32 if self._backend.device.type == "cpu" else self._backend.dtype
        self.torch_bytes = 0

        with _errors_of_config(), torch.device("meta"):
            self._model = AutoModel.from_config(config, dtype=self.dtype, trust_remote_code=False)
        self.unused = self._remove(family.unused_parts)
        if isinstance(self._backend, Encoding):
            self._pack_encoder_layers(packer)
        modules = {
            path: module
            for path, module in self._model.named_modules()
            if not path.startswith(_LANGUAGE_MODELS) or path.endswith(family.image_modules)
        }
        with _errors_of_config():
            _compute_buffers(self._model, list(modules.values()))
        self._model.eval()
        self._pack_bare_matrices(packer)
        for path, module in modules.items():
            name = plain_name(f"model.{path}")
            if type(module) is nn.Linear:
                self._model.set_submodule(path, self._pack_linear(module, name, packer))
            else:
                self._load_in_torch(module, name, packer)
        # The model would take its type and its device from this part, which has no weights.
        if hasattr(self._model, "text_model"):
            del self._model.text_model

    @contextmanager
    def adapted(self, terms: Terms) -> Iterator[Any]:
        """transformers' model, under these adapters."""
        threads = torch.get_num_threads()
        torch.set_num_threads(getattr(self._backend, "threads", threads))
        self._active.terms = terms
        try:
            with (
                torch.no_grad(),
                torch.autocast(self._backend.device.type, enabled=False),
                without_cudnn_attention(),  # it plans anew for each size of image
            ):
                yield self._model
        finally:
            self._active.terms = ()
            torch.set_num_threads(threads)

    def _remove(self, parts: tuple[str, ...]) -> frozenset[str]:
        """Gives the names of their modules."""
        paths = [path for path, _ in self._model.named_modules() if path.partition(".")[0] in parts]
        for part in parts:
            setattr(self._model, part, None)
        return frozenset(plain_name(f"model.{path}") for path in paths)

    def _pack_bare_matrices(self, packer: Packer) -> None:
        """A parameter that `plain_name` calls the weight of a module becomes that module."""
        for path, parameter in list(self._model.named_parameters()):
            if path.endswith(BARE_MATRIX):
                owner = self._model.get_submodule(path.rpartition(".")[0])
                name = plain_name(f"model.{path}").removesuffix(".weight")
                packed = packer.transposed_linear(name, *parameter.shape)
                delattr(owner, BARE_MATRIX)
                setattr(owner, name.rpartition(".")[2], _Projection(self._backend, packed, self._active, self.dtype))

    def _pack_encoder_layers(self, packer: Packer) -> None:
        """Each keeps its module, because transformers collects hidden states by the module's class."""
        for path, module in list(self._model.named_modules()):
            if is_encoder_layer(module):
                layer = EncoderLayer(module, plain_name(f"model.{path}"), packer)
                module.forward = partial(_run_encoder_layer, layer, self._active)
                for part in dict(module.named_children()):
                    delattr(module, part)

    def _pack_linear(self, module: nn.Linear, name: str, packer: Packer) -> _Projection:
        has_bias = module.bias is not None
        packed = packer.linear({name: module.out_features}, module.in_features, has_bias)
        return _Projection(self._backend, packed, self._active, self.dtype)

    def _load_in_torch(self, module: nn.Module, name: str, packer: Packer) -> None:
        device = self._backend.device
        stored = {}
        for leaf, empty in list(module.named_parameters(recurse=False)):
            stored[leaf] = packer.checkpoint.read(f"{name}.{leaf}", *empty.shape)
            parameter = nn.Parameter(stored[leaf].to(device, self.dtype), requires_grad=False)
            setattr(module, leaf, parameter)
            self.torch_bytes += parameter.nbytes
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            if leaf not in module._non_persistent_buffers_set:  # such as the bounds that Gemma 4 clips to
                buffer = packer.checkpoint.read(f"{name}.{leaf}", *buffer.shape).to(buffer.dtype)
            setattr(module, leaf, buffer.to(device))
        if "weight" in stored:
            site = packer.vector_site(name, stored["weight"], stored.get("bias"))
            adapted = partial(_adapted_forward, self._backend, self._active, site)
            module.forward = partial(adapted, module.forward, module)


@contextmanager
def _errors_of_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds
        cause = Detail(f"{type(error).__name__}: {first_line(error)}")
        raise ModelError("The vision tower in the model's config.json cannot be built (", cause, ").") from error


def _run_encoder_layer(
    layer: EncoderLayer, active: _ActiveAdapters, tiles: torch.Tensor, *mask: Any, **options: Any
) -> torch.Tensor:
    (tile,) = tiles
    return layer.forward(tile, active.terms)[None]


def _adapted_forward(
    backend: Backend, active: _ActiveAdapters, site: int, forward: Any, module: Any, *inputs: Any
) -> Any:
    """Run a norm or a convolution with the weight or the bias that an adapter has saved for it."""
    if not active.terms:
        return forward(*inputs)
    adapter, _ = active.terms[0]  # an adapter that saves these is never part of a blend
    weight, shift = backend.vectors_at(adapter, site)
    originals = {leaf: parameter.data for leaf, parameter in module.named_parameters(recurse=False)}
    try:
        if weight is not None:
            module.weight.data = weight.to(module.weight)
        if shift is not None:
            module.bias.data = originals["bias"] + shift.to(module.bias)
        return forward(*inputs)
    finally:
        for leaf, values in originals.items():
            getattr(module, leaf).data = values


def _compute_buffers(model: Any, modules: list[nn.Module]) -> None:
    """Most buffers are in no checkpoint. Initialising computes them, and skips what has no memory."""
    for module in modules:
        if list(module.buffers(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
