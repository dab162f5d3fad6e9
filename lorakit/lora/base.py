"""What adapters need to know of the base model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from lorakit.base.hub import hub_id_of

_QUANTISED_COPY = re.compile(r"(-unsloth)?-(bnb-)?(\d+bit|int[48]|awq|gptq|fp8|fp16|bf16)\b.*$")
# transformers has moved the parts of vision models about. These undo every layout that it has had.
_RENAMINGS = (
    (re.compile(r"^(?:model\.)?language_model\.lm_head"), "lm_head"),
    (re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?"), "model."),
    (re.compile(r"^(?:model\.)?(vision_tower)\.vision_model\b"), r"model.\1"),
    (re.compile(r"^(vision_tower|vision_model|visual|connector|multi_modal_projector)\b"), r"model.\1"),
)


def plain_name(name: str) -> str:
    """One name for a module or a tensor of a vision model, with its language model named as if it stood alone."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


@dataclass(frozen=True)
class Target:
    """A module that an adapter may change. Its weight is [rows, columns], or [rows] for a norm.

    Of a "fixed" one, such as a tower's convolution, only the bias may change.
    """

    kind: Literal["linear", "embedding", "norm", "fixed"]
    site: int
    rows: int
    columns: int
    unpack: Callable[[int, int], torch.Tensor] | None  # gives a run of the site's rows
    bias: torch.Tensor | None = None
    first_row: int = 0  # within a fused projection
    transposed: bool = False  # in files, as GPT-2 has it
    norm_offset: float = 0.0

    def weight(self, first: int, stop: int) -> torch.Tensor:
        assert self.unpack is not None
        return self.unpack(self.first_row + first, stop - first)


@dataclass(frozen=True)
class Modules:
    targets: Mapping[str, Target]  # by transformers' name, and within a site in order
    embedding: str
    head: str
    tied: bool
    image_sites: frozenset[int] = frozenset()  # those that act on images and not on the prompt's rows

    @property
    def vocabulary_size(self) -> int:
        return self.targets[self.head].rows

    @property
    def input_only_tokens(self) -> int:
        """How many more rows the embedding has than the head. Mllama's image token is one of them."""
        return self.targets[self.embedding].rows - self.vocabulary_size

    def find(self, saved_name: str) -> str | None:
        """Our name for a module that was saved inside another wrapper, or without the model's own."""
        if saved_name in self.targets:
            return saved_name
        inner = plain_name(saved_name)
        prefix = self.embedding.partition(".")[0]
        return next((name for name in (inner, f"{prefix}.{inner}") if name in self.targets), None)


@dataclass(frozen=True)
class Base:
    name: str
    hub_id: str | None  # as of the start: in another working folder, a relative path would pass for one
    modules: Modules
    dtype: torch.dtype


def is_another_model(our_id: str | None, claimed: str | None) -> bool:
    """Whether an adapter's base name surely means another model. A path or a mirror proves nothing."""
    their_id = claimed and hub_id_of(claimed)
    if not our_id or not their_id or "/" not in their_id:
        return False
    shorter, longer = sorted((_model_name(our_id), _model_name(their_id)), key=len)
    return not longer.endswith(shorter)


def _model_name(hub_id: str) -> str:
    return _QUANTISED_COPY.sub("", hub_id.rpartition("/")[2].lower())
