"""What adapters need to know of the base model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from lorakit.hub import hub_id_of

_QUANTISED_COPY = re.compile(r"(-unsloth)?-(bnb-)?(\d+bit|int[48]|awq|gptq|fp8|fp16|bf16)\b.*$")
# Where the language model lies in a model with a vision tower, in the old layout and the new.
_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.|(?P<new>model\.language_model\.))")


@dataclass(frozen=True)
class Target:
    """A module that an adapter may change. Its weight is [rows, columns], or [rows] for a norm."""

    kind: Literal["linear", "embedding", "norm"]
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

    @property
    def vocabulary_size(self) -> int:
        return self.targets[self.head].rows

    def find(self, saved_name: str) -> str | None:
        """Our name for a module that was saved inside another wrapper, or without the model's own."""
        if saved_name in self.targets:
            return saved_name
        inner = _LANGUAGE_MODEL.sub(lambda match: "model." if match["new"] else "", saved_name)
        prefix = self.embedding.partition(".")[0]
        return next((name for name in (inner, f"{prefix}.{inner}") if name in self.targets), None)


@dataclass(frozen=True)
class Base:
    name: str
    modules: Modules
    dtype: torch.dtype


def is_another_model(ours: str, claimed: str | None) -> bool:
    """Whether an adapter's base name surely means another model. A path or a mirror proves nothing."""
    our_id, their_id = hub_id_of(ours), claimed and hub_id_of(claimed)
    if not our_id or not their_id or "/" not in their_id:
        return False
    shorter, longer = sorted((_plain_name(our_id), _plain_name(their_id)), key=len)
    return not longer.endswith(shorter)


def _plain_name(hub_id: str) -> str:
    return _QUANTISED_COPY.sub("", hub_id.rpartition("/")[2].lower())
