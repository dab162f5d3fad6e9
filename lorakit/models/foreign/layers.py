"""One forward pass of a transformers model, with each row's adapter."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from lorakit.base.batch import Terms
from lorakit.models.foreign.cache_sizes import CACHE_NAMES
from lorakit.models.foreign.hooks import AdapterHooks
from lorakit.models.foreign.sites import Usage, find_sites, observe
from lorakit.models.formats.in_transformers import widen_for_peft

_DRY_RUN = tuple(range(3, 14))  # token ids. No layer has this many heads, so a shape shows which axis is the rows


@dataclass(frozen=True)
class Wanted:
    """The rows of a pass whose results are needed, in ascending order."""

    logits: Sequence[int] = ()
    hidden: Sequence[int] = ()

    def __bool__(self) -> bool:
        return bool(self.logits or self.hidden)

    def within(self, rows: Sequence[int]) -> "Wanted":
        """Those that are among these rows, counted from the first of them."""
        places = {row: place for place, row in enumerate(rows)}
        return Wanted(
            logits=[places[row] for row in self.logits if row in places],
            hidden=[places[row] for row in self.hidden if row in places],
        )


@dataclass(frozen=True)
class Results:
    """In float32, for the rows that were wanted."""

    logits: torch.Tensor
    hidden: torch.Tensor
    cache: Any = None


class Layers:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model.requires_grad_(False).eval().to(device)
        self.device = device
        self.arguments = inspect.signature(model.forward).parameters.keys()
        self.cache_name = next((name for name in CACHE_NAMES if name in self.arguments), None)
        usage = self._dry_run()
        hollow = [module for module in model.modules() if usage.is_bypassed(module) and hasattr(module, "quantized")]
        for module in hollow:
            _widen(module)
        if hollow:
            usage = self._dry_run()  # the first knows nothing of their new weights
        sites = find_sites(model, usage)
        self.modules = sites.modules
        self.hooks = AdapterHooks(sites, usage, len(_DRY_RUN))

    @torch.no_grad()
    def run(self, token_ids: Sequence[int], terms: Sequence[Terms], wanted: Wanted, **inputs: Any) -> Results:
        """`inputs` go to the model."""
        head_rows: Sequence[int] = range(len(token_ids))
        logit_places = wanted.logits
        if "logits_to_keep" in self.arguments:
            head_rows = wanted.logits or [0]  # the model must compute one at least
            logit_places = range(len(wanted.logits))
            inputs["logits_to_keep"] = self._tensor(head_rows)
        if wanted.hidden:
            inputs["output_hidden_states"] = True
        with self.hooks.applying(terms, [terms[row] for row in head_rows]):
            outputs = self.model(input_ids=self._tensor([token_ids]), return_dict=True, **inputs)

        logits = outputs.logits[0, self._tensor(logit_places)].float()
        hidden = torch.empty(0, device=self.device)
        if wanted.hidden:
            hidden = outputs.hidden_states[-1][0, self._tensor(wanted.hidden)].float()
        return Results(logits, hidden, outputs.get(self.cache_name))

    @torch.no_grad()
    def _dry_run(self) -> Usage:
        return observe(self.model, partial(self.model, input_ids=self._tensor([_DRY_RUN]), use_cache=False))

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def widened(logits: torch.Tensor, width: int) -> torch.Tensor:
    """With the tokens that the model did not score ruled out. Some cut the padding off their vocabulary."""
    return functional.pad(logits, (0, max(0, width - logits.shape[1])), value=-torch.inf)


def _widen(module: Any) -> None:
    """A quantised module has no weight for the model to read."""
    placeholder = module.weight
    widen_for_peft(module)
    module.to(placeholder.device, placeholder.dtype)
    vars(module).pop("quantized", None)
    vars(module).pop("forward", None)
