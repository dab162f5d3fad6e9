"""Packs a checkpoint's modules for a backend, and records where an adapter can reach each one."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

from lorakit.backends.protocol import Backend, Matrix, Quantizing
from lorakit.lora.base import Modules, Target
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.spec import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Placed(NamedTuple):
    weights: Any  # a backend's matrix or norm
    site: int


class Packer:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, backend: Backend, first_site: int = 0) -> None:
        self.bytes = 0
        self._spec = spec
        self._checkpoint = checkpoint
        self._backend = backend
        self._sites = count(first_site)
        self._targets: dict[str, Target] = {}
        self._tied = False

    def modules(self) -> Modules:
        return Modules(self._targets, EMBEDDING, HEAD, self._tied)

    def embedding_and_head(self) -> tuple[Placed, Placed]:
        shape = self._spec.vocabulary_size, self._spec.hidden_size
        table = self._checkpoint.read(f"{EMBEDDING}.weight", shape[0] + self._spec.input_only_tokens, shape[1])
        embedding = head = self._matrix([table])
        self._tied = self._spec.tied_head
        if f"{HEAD}.weight" in self._checkpoint or not self._tied:
            # Like transformers, trust a stored head that differs over a config that says it is tied.
            stored = self._checkpoint.read(f"{HEAD}.weight", *shape)
            if not torch.equal(stored, table):
                head, self._tied = self._matrix([stored]), False
        placed = Placed(embedding, next(self._sites)), Placed(head, next(self._sites))
        read_embedding = self._reader(placed[0], EMBEDDING)
        read_head = self._reader(placed[1], EMBEDDING if head is embedding else HEAD)
        self._targets[EMBEDDING] = Target("embedding", placed[0].site, len(table), shape[1], read_embedding)
        self._targets[HEAD] = Target("linear", placed[1].site, *shape, read_head)
        return placed

    def linear(self, parent: str, modules: dict[str, int], inputs: int, has_bias: bool) -> Placed:
        read, sizes = self._checkpoint.read, {f"{parent}.{name}": size for name, size in modules.items()}
        parts = [read(f"{module}.weight", size, inputs) for module, size in sizes.items()]
        biases = {module: read(f"{module}.bias", size) for module, size in sizes.items() if has_bias}
        placed = Placed(self._matrix(parts, torch.cat([*biases.values()]) if biases else None), next(self._sites))
        first = 0
        for module, size in sizes.items():
            unpack = self._reader(placed, module, first)
            self._targets[module] = Target("linear", placed.site, size, inputs, unpack, biases.get(module), first)
            first += size
        return placed

    def norm(self, module: str, size: int) -> Placed:
        weight, site = self._checkpoint.read(f"{module}.weight", size), next(self._sites)
        self._targets[module] = Target("norm", site, size, 0, None, norm_offset=self._spec.norm_offset)
        return Placed(self._backend.pack_norm(weight.float() + self._spec.norm_offset, self._spec.norm_epsilon), site)

    def gate(self, name: str) -> float:
        return float(self._checkpoint.read(name, 1).float().tanh())

    def in_torch(self, module: str, weight: torch.Tensor, bias: torch.Tensor | None) -> int:
        """A site for a module of a tower that is not packed."""
        site = next(self._sites)
        self._targets[module] = Target("norm" if weight.ndim == 1 else "fixed", site, len(weight), 0, None, bias)
        return site

    def _reader(self, placed: Placed, module: str, first_row: int = 0) -> Callable[[int, int], torch.Tensor]:
        """Adapters were trained on the weights as they are in the files, so those are what they are set against."""
        if not self._spec.quantized:
            return partial(self._backend.unpack_matrix, placed.weights)
        checkpoint, dtype = self._checkpoint, self._backend.dtype
        return lambda first, count: checkpoint.read_rows(f"{module}.weight", first - first_row, count).to(dtype).float()

    def _matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        if self._spec.quantized:
            assert isinstance(self._backend, Quantizing)
            matrix = self._backend.pack_int8(parts, bias)
            self.bytes += matrix.nbytes
            return matrix
        self.bytes += sum(part.numel() for part in parts) * self._backend.dtype.itemsize
        return self._backend.pack_matrix(parts, bias)
