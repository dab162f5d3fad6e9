"""Runs a model that our decoder does not know on transformers' own layers.

The batch goes in as one long row of tokens. Attention is swapped for the reference backend's paged one,
and hooks apply each row's adapter, so batching, caching and every adapter kind work as they do elsewhere.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from lorakit.backends.protocol import AttentionStyle, CacheShape, Floats
from lorakit.backends.torch.operations import TorchPass, TorchRows
from lorakit.backends.torch.reference import ReferenceBackend, ReferenceCache
from lorakit.backends.torch.updates import adapt_linear, embed, updates_at
from lorakit.base.batch import Batch, BatchSpan, Terms
from lorakit.base.errors import ModelError, first_line
from lorakit.lora.base import Modules, Target
from lorakit.models.families import layer_types
from lorakit.models.families.base import SLIDING_ATTENTION
from lorakit.models.rope import FULL_ATTENTION

_ATTENTION = "lorakit_paged"
_PROBE_TOKENS = 13
_NO_ROPE = torch.empty(0)  # the model's layers have turned the queries and keys already


@dataclass
class _Step:
    """What the hooks and the attention function need of the forward pass under way."""

    windows: list[int]
    ops: TorchPass | None = None
    logit_rows: list[int] = field(default_factory=list)
    key_shapes: list[tuple[int, int]] = field(default_factory=list)  # of the layers that have run
    ids: torch.Tensor = _NO_ROPE

    def terms(self, is_head: bool = False) -> list[Terms]:
        terms = self.ops.terms if self.ops else []
        return [terms[row] for row in self.logit_rows] if is_head and terms else terms


class ForeignDecoder:
    def __init__(self, model: Any, backend: ReferenceBackend) -> None:
        self.backend = backend
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._model = model.requires_grad_(False).eval().to(backend.device)
        kinds = layer_types(model.config)
        if others := set(kinds) - {FULL_ATTENTION, SLIDING_ATTENTION}:
            raise ModelError(f"it has {min(others)} layers, which a paged K/V cache cannot serve.")
        self._step = _Step([model.config.sliding_window if kind == SLIDING_ATTENTION else 0 for kind in kinds])
        try:
            self._probe()
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"its layers do not run on a paged K/V cache ({first_line(error)}).") from error

    def forward(self, batch: Batch, cache: Any) -> Floats:
        ops = self.backend.begin(batch, cache)
        return ops.read(self.logits(ops, batch))

    def logits(self, ops: TorchPass, batch: Batch) -> TorchRows:
        logits = self._run(batch.token_ids, ops.positions, list(batch.logit_rows) or [0], ops)
        terms = [ops.terms[row] for row in batch.logit_rows]
        return TorchRows(logits[: len(terms)].float(), terms)

    @torch.no_grad()
    def _run(self, ids: Any, positions: torch.Tensor, logit_rows: list[int], ops: TorchPass | None) -> torch.Tensor:
        step, device = self._step, self.backend.device
        step.ops, step.logit_rows, step.key_shapes = ops, logit_rows, []
        try:
            logits: torch.Tensor = self._model(
                input_ids=torch.tensor([ids], device=device),
                position_ids=positions[None],
                logits_to_keep=torch.tensor(logit_rows, device=device),
                use_cache=False,
                lorakit_step=step,
            ).logits
        finally:
            step.ops = None  # which holds the batch's adapters
        return logits[0]

    def _probe(self) -> None:
        """Learn the cache's shape, and refuse a model whose answer changes when we cut and mix its rows."""
        ids = list(range(3, 3 + _PROBE_TOKENS))
        positions = torch.arange(_PROBE_TOKENS, device=self.backend.device)
        with torch.no_grad():
            expected = self._model(input_ids=positions[None] + 3, use_cache=False).logits[0, -4:].float().cpu()
        AttentionInterface.register(_ATTENTION, _paged_attention)
        self._model.set_attn_implementation(_ATTENTION)
        self.modules = _attach_hooks(self._model, self._step, partial(self._run, ids, positions, [0, 1], None))
        shapes = self._step.key_shapes
        if len(shapes) != len(self._step.windows) or len(set(shapes)) != 1:
            raise ModelError("not every layer has ordinary attention through transformers' attention interface.")
        self.cache_shape = CacheShape(len(shapes), *shapes[0])
        cache: ReferenceCache = self.backend.allocate_cache(self.cache_shape, 2)
        self.forward(Batch(tuple(ids[:-4]), (BatchSpan(_PROBE_TOKENS - 4, 0, (0,)),), ()), cache)
        spans = BatchSpan(2, 0, (1,)), BatchSpan(4, _PROBE_TOKENS - 4, (0,))
        got = torch.from_numpy(self.forward(Batch((1, 2, *ids[-4:]), spans, (2, 3, 4, 5)), cache))
        tolerance = 1e-3 if self.backend.dtype == torch.float32 else 0.1
        if not (got - expected).norm() <= tolerance * expected.norm():
            raise ModelError("its answer changes on a paged K/V cache, so its attention is not ordinary.")


def _paged_attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, rows, head size], and gives [1, rows, heads, head size]."""
    step: _Step = options["lorakit_step"]
    if options.get("s_aux") is not None or value.shape != key.shape:
        raise ModelError("it has attention sinks, or values unlike its keys, which are not supported.")
    layer = len(step.key_shapes)
    step.key_shapes.append((key.shape[1], key.shape[3]))
    if step.ops is None:  # the probe wants only the shapes
        return query.transpose(1, 2).contiguous(), None
    scale = options.get("scaling") or query.shape[3] ** -0.5
    style = AttentionStyle(_NO_ROPE, _NO_ROPE, 1.0, scale, step.windows[layer], options.get("softcap") or 0.0)
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return step.ops.attend(queries, keys, values, layer, style)[None].contiguous(), None


def _attach_hooks(model: Any, step: _Step, run_probe: Any) -> Modules:
    """A module can be adapted if it sees each row of the batch once and in order, as an expert does not."""
    leaves = {module: name for name, module in model.named_modules() if _kind_of(module) and ".experts." not in name}
    head, shapes = model.get_output_embeddings(), {}
    watches = [
        module.register_forward_hook(lambda module, inputs, output: shapes.update({module: output.shape[:-1].numel()}))
        for module in leaves
    ]
    run_probe()
    for watch in watches:
        watch.remove()
    targets = {}
    for site, (module, name) in enumerate(leaves.items()):
        if module is head or shapes.get(module) == _PROBE_TOKENS:
            targets[name] = _hook(module, site, step, module is head)
    embedding = model.get_input_embeddings()
    return Modules(targets, leaves[embedding], leaves[head], head.weight is embedding.weight)


def _kind_of(module: nn.Module) -> str | None:
    if type(module) in (nn.Linear, Conv1D):
        return "linear"
    if type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")):
        return "embedding"
    return "norm" if "Norm" in type(module).__name__ and getattr(getattr(module, "weight", 0), "ndim", 0) == 1 else None


def _hook(module: Any, site: int, step: _Step, is_head: bool) -> Target:
    kind, bias = _kind_of(module), getattr(module, "bias", None)
    bias = None if bias is None else bias.detach().cpu()
    if kind == "norm":
        module.register_forward_hook(partial(_adapt_norm, step, site))
        return Target("norm", site, len(module.weight), 0, None, bias)
    transposed = isinstance(module, Conv1D)
    weight = module.weight.detach().T if transposed else module.weight.detach()

    def unpack(first: int, count: int) -> torch.Tensor:
        rows: torch.Tensor = weight[first : first + count].to("cpu", torch.float32, copy=True)
        return rows

    if kind == "linear":
        module.register_forward_hook(partial(_adapt_linear, step, site, is_head))
        return Target("linear", site, len(weight), weight.shape[1], unpack, bias, transposed=transposed)
    module.register_forward_pre_hook(partial(_hide_added_tokens, step))
    module.register_forward_hook(partial(_adapt_embedding, step, site))
    return Target("embedding", site, len(weight), weight.shape[1], unpack)


def _adapt_linear(step: _Step, site: int, is_head: bool, module: Any, inputs: Any, output: torch.Tensor) -> Any:
    if not any(updates_at(terms := step.terms(is_head), site)):
        return output
    adapted = adapt_linear(inputs[0].flatten(0, -2), output.flatten(0, -2), terms, site)
    return adapted.to(output.dtype).unflatten(0, output.shape[:-1])


def _hide_added_tokens(step: _Step, module: Any, inputs: Any) -> Any:
    step.ids = inputs[0]
    return inputs[0].clamp(max=len(module.weight) - 1)


def _adapt_embedding(step: _Step, site: int, module: Any, inputs: Any, output: torch.Tensor) -> Any:
    if not any(updates_at(step.terms(), site)):
        return output
    rows = embed(module.weight, step.ids.flatten(), step.terms(), site).to(output.dtype)
    return (rows * getattr(module, "embed_scale", 1)).to(output.dtype).view_as(output)


def _adapt_norm(step: _Step, site: int, module: Any, inputs: Any, output: torch.Tensor) -> Any:
    result = output.flatten(0, -2)
    for rows, update, _ in updates_at(step.terms(), site):
        if update.norm is not None:
            own = module.weight
            module.weight = nn.Parameter(update.norm.to(own.dtype), requires_grad=False)
            try:
                result[rows] = module.forward(inputs[0].flatten(0, -2)[rows])
            finally:
                module.weight = own
        if update.gain_and_shift:  # a saved bias
            result[rows] += update.gain_and_shift[1].to(result.dtype)
    return result.view_as(output)
