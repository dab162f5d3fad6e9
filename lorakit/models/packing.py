"""What layers pack themselves with. It records the adapter sites and caches that they declare."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple

import torch

from lorakit.backends.narrow import NarrowWeights, Weights
from lorakit.backends.protocol import (
    Activation,
    ActivationName,
    Attention,
    AttentionStyle,
    Backend,
    Matrix,
    Quantizing,
)
from lorakit.lora.base import Modules, Target, rows_of
from lorakit.lora.fingerprint import Fingerprint
from lorakit.models.caches import CacheLayers, SequenceCaches
from lorakit.models.checkpoint import Checkpoint, StoredModule

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Packed(NamedTuple):
    """Weights in a backend's own form, and the site at which an adapter can change them."""

    weights: Any  # a matrix or a norm
    site: int


class Packer:
    """Modules go by their names in the checkpoint. Each packed one becomes an adapter site."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        int8: bool = False,
        first_site: int = 0,
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.weight_bytes = 0
        self.table_bytes = 0  # those among them that are only looked up, in a further embedding
        self.expert_bytes = 0  # those among them that only some rows read
        self.active_share = 1.0  # of the experts, that one row reads
        self.targets: dict[str, Target] = {}
        self.unused: frozenset[str] = frozenset()  # for `Modules`
        self.caches = SequenceCaches()  # of a sequence's own tokens
        self.image_memory = CacheLayers()  # of its images, for cross-attention
        self._int8 = int8
        self._bits = backend.default_bits if isinstance(backend, Quantizing) else None
        if int8:
            self._bits = 8
        self._sites = count(first_site)
        self._is_tied = False
        self._styles: dict[AttentionStyle, Attention] = {}
        self._activations: dict[ActivationName, Activation] = {}

    def modules(self) -> Modules:
        return Modules(self.targets, EMBEDDING, HEAD, self._is_tied, unused=self.unused)

    def embedding_and_head(
        self, input_tokens: int, output_tokens: int, hidden_size: int, tied: bool
    ) -> tuple[Packed, Packed]:
        table = self.checkpoint.read(f"{EMBEDDING}.weight", input_tokens, hidden_size)
        head_module = self.stored_module(HEAD, output_tokens, hidden_size)
        stored_head: Weights = table
        if self.checkpoint.has_matrix(HEAD) or not tied:
            stored_head = self._read_matrix(head_module)

        # Like transformers, trust a stored head that differs over a config that says it is tied.
        shares_table = stored_head is table or _are_equal(stored_head, table)
        self._is_tied = tied and shares_table
        # A table that is only looked up gains no speed from rounding.
        pack_table = self._pack_matrix if shares_table or self._int8 else self._pack_exactly
        embedding = Packed(pack_table([table]), next(self._sites))
        table_print = Fingerprint.of(table)
        del table  # which makes room for the head's packed copy
        matrix = embedding.weights if shares_table else self._pack_stack([stored_head])
        head = Packed(matrix, next(self._sites))

        read_table = self._row_reader(embedding, self.stored_module(EMBEDDING, input_tokens, hidden_size))
        self.targets[EMBEDDING] = Target(
            "embedding",
            embedding.site,
            input_tokens,
            hidden_size,
            read_table,
            fingerprint=table_print,
        )
        if shares_table:
            self.targets[HEAD] = replace(self.targets[EMBEDDING], kind="linear", site=head.site, rows=output_tokens)
        else:
            self.targets[HEAD] = self._linear_target(head, head_module, stored_head)
        return embedding, head

    def table(self, module: str, tokens: int, width: int) -> Packed:
        """A further embedding."""
        weight = self.checkpoint.read(f"{module}.weight", tokens, width)
        pack = self._pack_matrix if self._int8 else self._pack_exactly
        bytes_before = self.weight_bytes
        packed = Packed(pack([weight]), next(self._sites))
        self.table_bytes += self.weight_bytes - bytes_before
        read_rows = self._row_reader(packed, self.stored_module(module, tokens, width))
        self.targets[module] = Target("embedding", packed.site, tokens, width, read_rows)
        return packed

    def linear(self, outputs: Mapping[str, int], inputs: int, has_bias: bool = False) -> Packed:
        """Modules that read the same input, each with its number of outputs, as one product."""
        modules = {name: self.stored_module(name, size, inputs) for name, size in outputs.items()}
        biases = {}
        if has_bias:
            biases = {name: self.checkpoint.read(f"{name}.bias", size) for name, size in outputs.items()}
        return self.stack(modules, biases)

    def stack(
        self,
        modules: Mapping[str, StoredModule],
        biases: Mapping[str, torch.Tensor],
        exactly: bool = False,
    ) -> Packed:
        """As `linear`, for modules that are stored under other names than those that adapters know them by.

        Either all have a bias or none has. With `exactly`, whole weights are not rounded.
        """
        parts = [self._read_matrix(module) for module in modules.values()]
        bias = torch.cat(list(biases.values())) if biases else None
        packed = Packed(self._pack_stack(parts, bias, exactly), next(self._sites))

        first_row = 0
        for (name, module), part in zip(modules.items(), parts, strict=True):
            self.targets[name] = self._linear_target(packed, module, part, biases.get(name), first_row)
            first_row += module.outputs
        return packed

    def transposed_linear(self, module: str, inputs: int, outputs: int) -> Packed:
        """A bare parameter that rows are multiplied by. No library quantises it."""
        weight = self.checkpoint.read(f"{module}.weight", inputs, outputs).T.contiguous()
        packed = Packed(self._pack_exactly([weight]), next(self._sites))
        unpack = partial(self.backend.unpack_matrix, packed.weights)
        self.targets[module] = Target("linear", packed.site, outputs, inputs, unpack, transposed=True)
        return packed

    def norm(self, module: str, size: int, epsilon: float, offset: float = 0.0, key: str | None = None) -> Packed:
        """An RMS norm. `offset` is added to each stored weight. `key` is the weight's, if it is a bare parameter."""
        stored = self.checkpoint.read(key or f"{module}.weight", size)
        weight = stored.float() + offset
        site = next(self._sites)
        self.targets[module] = Target("norm", site, size, 0, partial(rows_of, stored), norm_offset=offset)
        return Packed(self.backend.pack_norm(weight, epsilon), site)

    def plain_norm(self, size: int, epsilon: float) -> Packed:
        """An RMS norm without weights. No adapter can name its site."""
        return Packed(self.backend.pack_norm(torch.ones(size), epsilon), next(self._sites))

    def attention(self, style: AttentionStyle) -> Attention:
        """Layers of one style share its packed form, so that a pass plans for it once."""
        if style not in self._styles:
            self._styles[style] = self.backend.pack_attention(style)
        return self._styles[style]

    def activation(self, name: ActivationName) -> Activation:
        if name not in self._activations:
            self._activations[name] = self.backend.pack_activation(name)
        return self._activations[name]

    def vector_site(self, module: str, weight: torch.Tensor, bias: torch.Tensor | None) -> int:
        """A site for a tower's norm or convolution, where an adapter can change only vectors."""
        site = next(self._sites)
        kind: Literal["norm", "fixed"] = "norm" if weight.ndim == 1 else "fixed"
        unpack = partial(rows_of, weight) if kind == "norm" else None
        self.targets[module] = Target(kind, site, len(weight), 0, unpack, bias)
        return site

    def stored_module(self, name: str, outputs: int, inputs: int) -> StoredModule:
        return StoredModule(self.checkpoint, name, outputs, inputs, self.backend.dtype)

    def _read_matrix(self, module: StoredModule) -> Weights:
        weight_format = self.checkpoint.format
        narrow = weight_format.read(module) if weight_format else None
        return module.whole() if narrow is None else narrow

    def _linear_target(
        self,
        packed: Packed,
        module: StoredModule,
        part: Weights,
        bias: torch.Tensor | None = None,
        first_row: int = 0,
    ) -> Target:
        if isinstance(part, NarrowWeights):
            read_rows = self._narrow_row_reader(packed, module)
        else:
            read_rows = self._row_reader(packed, module, first_row)
        return Target(
            "linear",
            packed.site,
            module.outputs,
            module.inputs,
            read_rows,
            bias,
            first_row,
            is_quantized=isinstance(part, NarrowWeights),
        )

    def _narrow_row_reader(self, packed: Packed, module: StoredModule) -> Callable[[int, int], torch.Tensor]:
        """Adapters were trained on the quantised weights, as PEFT saw them."""
        assert self.checkpoint.format is not None
        dtype = self.checkpoint.format.dtype_in_peft(module)
        unpack = partial(self.backend.unpack_matrix, packed.weights)
        return lambda first, count: unpack(first, count).to(dtype).float()

    def _row_reader(
        self,
        packed: Packed,
        module: StoredModule,
        first_row: int = 0,
    ) -> Callable[[int, int], torch.Tensor]:
        """Adapters were trained on the unrounded weights, so they are computed against those."""
        unpack = partial(self.backend.unpack_matrix, packed.weights)
        if self._bits is None:
            return unpack
        dtype = self.backend.dtype

        def read_rows(first: int, count: int) -> torch.Tensor:
            rows = module.reread(first - first_row, count)
            # Once the file is gone or holds another model, the rounded weights are the only true ones.
            return unpack(first, count) if rows is None else rows.to(dtype).float()

        return read_rows

    def _pack_stack(self, parts: list[Weights], bias: torch.Tensor | None = None, exactly: bool = False) -> Matrix:
        whole = [part for part in parts if isinstance(part, torch.Tensor)]
        if len(whole) == len(parts):
            return self._pack_exactly(whole, bias) if exactly else self._pack_matrix(whole, bias)
        matrix = self.backend.pack_narrow(parts, bias)
        self.weight_bytes += matrix.nbytes
        return matrix

    def _pack_matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        if self._bits is None:
            return self._pack_exactly(parts, bias)
        assert isinstance(self.backend, Quantizing)
        matrix = self.backend.pack_rounded(parts, bias, self._bits)
        self.weight_bytes += matrix.nbytes
        return matrix

    def _pack_exactly(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        self.weight_bytes += sum(part.numel() for part in parts) * self.backend.dtype.itemsize
        return self.backend.pack_matrix(parts, bias)


def _are_equal(head: Weights, table: torch.Tensor) -> bool:
    return isinstance(head, torch.Tensor) and torch.equal(head, table)
