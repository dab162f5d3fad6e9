"""The one decoder: a spec and a checkpoint, packed for a backend."""

from dataclasses import dataclass

import torch

from lorakit.batch import Batch
from lorakit.kernels.backend import Backend, Cache, Floats, Matrix, Norm, Pass, Rows
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.spec import ModelSpec, Projection

EMBEDDING_KEY = "model.embed_tokens.weight"
_HEAD_KEY = "lm_head.weight"
_HEAD_SITE = -1


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Matrix
    site: int

    def __call__(self, ops: Pass, rows: Rows) -> Rows:
        return ops.linear(rows, self.matrix, self.site)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    mlp_norm: Norm
    query_key_value: Linear
    attention_output: Linear
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        loader = _Loader(spec, checkpoint, backend)
        # The largest tensors go first, while there is room for them beside their packed copies.
        self._embedding, head = loader.embedding_and_head()
        self._head = Linear(head, _HEAD_SITE)
        self._layers = [loader.layer(index) for index in range(spec.layers)]
        self._final_norm = loader.norm("model.norm")
        self._rope = backend.pack_rope(spec.rope_frequencies, spec.rope_amplitude)
        self.weight_bytes = loader.elements * backend.dtype.itemsize

    def forward(self, batch: Batch, cache: Cache) -> Floats:
        """Write every row's keys and values to the cache, and give logits [logit rows, vocabulary]."""
        ops = self.backend.begin(batch, cache)
        scale = self.spec.head_size**-0.5
        hidden, update = ops.embed(self._embedding, batch.token_ids), None
        for index, layer in enumerate(self._layers):
            rows = layer.query_key_value(ops, ops.add_norm(hidden, update, layer.attention_norm))
            update = layer.attention_output(ops, ops.attention(rows, index, self._rope, scale))
            rows = layer.gate_up(ops, ops.add_norm(hidden, update, layer.mlp_norm))
            update = layer.down(ops, ops.gated_activation(rows))
        rows = ops.select(ops.add_norm(hidden, update, self._final_norm), batch.logit_rows)
        return ops.read(self._head(ops, rows))


class _Loader:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._backend = backend
        self.elements = 0

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = self._spec.vocabulary_size, self._spec.hidden_size
        table = self._checkpoint.read(EMBEDDING_KEY, *shape)
        embedding = self._matrix([table])
        if self._spec.tied_head and _HEAD_KEY not in self._checkpoint:
            return embedding, embedding
        # Like transformers, trust a stored head that differs over a config that says it is tied.
        head = self._checkpoint.read(_HEAD_KEY, *shape)
        return embedding, embedding if torch.equal(head, table) else self._matrix([head])

    def layer(self, index: int) -> Layer:
        return Layer(
            self.norm(f"model.layers.{index}.input_layernorm"),
            self.norm(f"model.layers.{index}.post_attention_layernorm"),
            *map(self._linear, self._spec.projections(index)),
        )

    def norm(self, module: str) -> Norm:
        weight = self._checkpoint.read(f"{module}.weight", self._spec.hidden_size)
        return self._backend.pack_norm(weight, self._spec.norm_epsilon)

    def _linear(self, projection: Projection) -> Linear:
        modules, read = projection.modules.items(), self._checkpoint.read
        parts = [read(f"{module}.weight", outputs, projection.inputs) for module, outputs in modules]
        bias = torch.cat([read(f"{module}.bias", size) for module, size in modules]) if projection.bias else None
        return Linear(self._matrix(parts, bias), projection.site)

    def _matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        self.elements += sum(part.numel() for part in parts)
        return self._backend.pack_matrix(parts, bias)
