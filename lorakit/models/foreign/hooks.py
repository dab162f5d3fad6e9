"""torch hooks that apply each row's adapter to the modules of a transformers model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakit.backends.torch.operations import TorchPass
from lorakit.backends.torch.updates import adapt_linear, embed, updates_at
from lorakit.base.batch import Terms
from lorakit.lora.base import Modules, Target, rows_of


@dataclass
class PassState:
    """What the hooks and the attention function need of the forward pass under way."""

    windows: list[int]  # for each layer
    ops: TorchPass | None = None  # None in a dry run
    logit_rows: list[int] = field(default_factory=list)
    key_shapes: list[tuple[int, int]] = field(default_factory=list)  # of the layers that have run
    token_ids: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    def terms(self, is_head: bool = False) -> list[Terms]:
        """The adapters of each row that a module sees. The head sees only the logit rows."""
        if self.ops is None:
            return []
        if is_head:
            return [self.ops.terms[row] for row in self.logit_rows]
        return self.ops.terms


def attach_hooks(model: Any, state: PassState, dry_run: Callable[[], object], rows: int) -> Modules:
    """A module can be adapted if it sees each of the dry run's `rows` once. An expert does not."""
    names = {}
    for name, module in model.named_modules():
        can_adapt = is_linear(module) or is_embedding(module) or is_norm(module)
        if can_adapt and ".experts." not in name:
            names[module] = name
    rows_seen = _count_rows(list(names), dry_run)

    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    targets = {}
    for site, (module, name) in enumerate(names.items()):
        if module is head or rows_seen.get(module) == rows:
            targets[name] = _hook(module, site, state, is_head=module is head)
    return Modules(targets, names[embedding], names[head], tied=head.weight is embedding.weight)


def _count_rows(modules: list[nn.Module], run: Callable[[], object]) -> dict[nn.Module, int]:
    counts = {}

    def count(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        counts[module] = output.shape[:-1].numel()

    handles = [module.register_forward_hook(count) for module in modules]
    run()
    for handle in handles:
        handle.remove()
    return counts


def is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def is_embedding(module: nn.Module) -> bool:
    """Of the subclasses, only one that scales its rows is known to do nothing else."""
    is_scaled = isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
    return type(module) is nn.Embedding or is_scaled


def is_norm(module: nn.Module) -> bool:
    """Each model in transformers has its own class of norm, and they share no base."""
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and isinstance(weight, torch.Tensor) and weight.ndim == 1


def _hook(module: Any, site: int, state: PassState, is_head: bool) -> Target:
    bias = getattr(module, "bias", None)
    if bias is not None:
        bias = bias.detach().cpu()
    if is_norm(module):
        module.register_forward_hook(partial(_adapt_norm, state, site))
        return Target("norm", site, len(module.weight), 0, partial(rows_of, module.weight.detach()), bias)

    transposed = isinstance(module, Conv1D)
    weight = module.weight.detach().T if transposed else module.weight.detach()
    rows, columns = weight.shape

    def read_rows(first: int, count: int) -> torch.Tensor:
        part: torch.Tensor = weight[first : first + count]
        return part.to("cpu", torch.float32, copy=True)

    if is_linear(module):
        module.register_forward_hook(partial(_adapt_linear, state, site, is_head))
        if hasattr(module, "quantized"):
            return Target("linear", site, rows, columns, module.quantized.rows_in_peft, bias, is_quantized=True)
        return Target("linear", site, rows, columns, read_rows, bias, transposed=transposed)
    module.register_forward_pre_hook(partial(_hide_added_tokens, state))
    module.register_forward_hook(partial(_adapt_embedding, state, site))
    return Target("embedding", site, rows, columns, read_rows)


def _adapt_linear(
    state: PassState,
    site: int,
    is_head: bool,
    module: Any,
    inputs: Any,
    output: torch.Tensor,
) -> Any:
    terms = state.terms(is_head)
    if not any(updates_at(terms, site)):
        return output
    adapted = adapt_linear(inputs[0].flatten(0, -2), output.flatten(0, -2), terms, site)
    return adapted.to(output.dtype).unflatten(0, output.shape[:-1])


def _hide_added_tokens(state: PassState, module: Any, inputs: Any) -> Any:
    """The base's table has no rows for an adapter's own tokens. `_adapt_embedding` adds them."""
    state.token_ids = inputs[0]
    return inputs[0].clamp(max=len(module.weight) - 1)


def _adapt_embedding(state: PassState, site: int, module: Any, inputs: Any, output: Any) -> Any:
    terms = state.terms()
    if not any(updates_at(terms, site)):
        return output
    rows = embed(module.weight, state.token_ids.flatten(), terms, site).to(output.dtype)
    scaled = rows * getattr(module, "embed_scale", 1)
    return scaled.to(output.dtype).view_as(output)


def _adapt_norm(state: PassState, site: int, module: Any, inputs: Any, output: torch.Tensor) -> Any:
    result = output.flatten(0, -2)
    for rows, update, _ in updates_at(state.terms(), site):
        if update.norm is not None:
            original = module.weight
            module.weight = nn.Parameter(update.norm.to(original.dtype), requires_grad=False)
            try:
                result[rows] = module.forward(inputs[0].flatten(0, -2)[rows])
            finally:
                module.weight = original
        if update.gain_and_shift:
            _, saved_bias_shift = update.gain_and_shift
            result[rows] += saved_bias_shift.to(result.dtype)
    return result.view_as(output)
