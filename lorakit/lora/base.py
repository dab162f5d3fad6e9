"""What adapters need to know of the base model."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from lorakit.base.hub import ModelIdentity
from lorakit.lora.fingerprint import Fingerprint
from lorakit.lora.tasks.capabilities import Capabilities

# Gemma 3's projector multiplies by this parameter. Its plain name is that of a linear module's weight.
BARE_MATRIX = "mm_input_projection_weight"
BARE_MATRIX_AS_MODULE = "mm_input_projection.weight"
# transformers has moved the parts of vision models about. These undo every layout that it has had.
_RENAMINGS = (
    (re.compile(r"^(?:model\.)?language_model\.lm_head"), "lm_head"),
    (re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?"), "model."),
    (re.compile(r"^(?:model\.)?(vision_tower)\.vision_model\b"), r"model.\1"),
    (re.compile(r"^(vision_tower|vision_model|visual|connector|multi_modal_projector|embed_vision)\b"), r"model.\1"),
)


def rows_of(tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """A `Target`'s `unpack`, for a weight that is kept as it was stored."""
    return tensor[first : first + count].to("cpu", torch.float32)


def plain_name(name: str) -> str:
    """One name for a module or a tensor of a vision model, with its language model named as if it stood alone."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name.replace(BARE_MATRIX, BARE_MATRIX_AS_MODULE)


def ties_head(config: Any) -> bool:
    """As in transformers, the config of a whole vision model overrules that of its language model."""
    of_language_model = getattr(config.get_text_config(), "tie_word_embeddings", False)
    return bool(getattr(config, "tie_word_embeddings", of_language_model))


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
    # Of the embedding as it is stored. It spares a live load from unpacking it.
    fingerprint: Fingerprint | None = None
    is_quantized: bool = False  # in its checkpoint, or as QLoRA does it
    # Of an expert's matrix, which is named "<holder>.<expert>.<leaf>": the holder's 3-D parameter that it is part of.
    stack: str | None = None
    # Of a vector with a factor for each expert, which no backend has a site for: each expert's down projection.
    scaled: tuple["Target", ...] = ()
    is_bypassed: bool = False  # the model reads its weight and never calls it, so PEFT's LoRA has no effect

    def weight(self, first: int, stop: int) -> torch.Tensor:
        assert self.unpack is not None
        return self.unpack(self.first_row + first, stop - first)


@dataclass(frozen=True)
class Stack:
    """One projection of all of a layer's experts, which transformers keeps in one 3-D parameter."""

    name: str  # the parameter's
    experts: list[dict[str, Target]]  # the targets at each expert's site

    @property
    def sites(self) -> list[int]:
        return [next(iter(expert.values())).site for expert in self.experts]

    @property
    def rows(self) -> int:
        return sum(target.rows for target in self.experts[0].values())

    @property
    def columns(self) -> int:
        return self._first.columns

    @property
    def transposed(self) -> bool:
        return self._first.transposed

    @property
    def has_bias(self) -> bool:
        return self._first.bias is not None

    @property
    def shape(self) -> list[int]:
        matrix = [self.columns, self.rows] if self.transposed else [self.rows, self.columns]
        return [len(self.experts), *matrix]

    def split(self, tensor: torch.Tensor) -> Iterator[tuple[str, Target, torch.Tensor]]:
        """Each target with its part of the parameter or of its bias, as a module of its own would store it."""
        axis = -1 if self.transposed else 0
        for expert, values in zip(self.experts, tensor, strict=True):
            for name, target in expert.items():
                yield name, target, values.narrow(axis, target.first_row, target.rows)

    @property
    def _first(self) -> Target:
        return next(iter(self.experts[0].values()))


def stacks_in(targets: Mapping[str, Target]) -> dict[str, dict[str, Stack]]:
    """By the module that holds them, and then by their own names, in the order of its parameters."""
    stacks: dict[str, dict[str, Stack]] = {}
    for name, target in targets.items():
        if target.stack is None:
            continue
        holder, expert, _ = name.rsplit(".", 2)
        stack = stacks.setdefault(holder, {}).setdefault(target.stack, Stack(f"{holder}.{target.stack}", []))
        if int(expert) == len(stack.experts):
            stack.experts.append({})
        stack.experts[-1][name] = target
    return stacks


@dataclass(frozen=True)
class Modules:
    targets: Mapping[str, Target]  # by transformers' name, and within a site in order
    embedding: str
    head: str
    tied: bool
    image_sites: frozenset[int] = frozenset()  # those that act on images and not on the prompt's rows
    # Modules of transformers' model that no request reaches, such as an audio tower's.
    unused: frozenset[str] = frozenset()

    @property
    def vocabulary_size(self) -> int:
        return self.targets[self.head].rows

    @property
    def hidden_size(self) -> int:
        return self.targets[self.head].columns

    @property
    def input_only_tokens(self) -> int:
        """How many more rows the embedding has than the head. Mllama's image token is one of them."""
        return self.targets[self.embedding].rows - self.vocabulary_size

    @cached_property
    def stacks(self) -> dict[str, dict[str, Stack]]:
        return stacks_in(self.targets)

    @cached_property
    def expert_leaves(self) -> frozenset[str]:
        """The last parts of the names of experts' targets."""
        return frozenset(name.rpartition(".")[2] for name, target in self.targets.items() if target.stack)

    def is_unused(self, saved_name: str) -> bool:
        plain = plain_name(saved_name)
        return plain in self.unused or f"model.{plain}" in self.unused

    @property
    def layer_embedding(self) -> str | None:
        """Gemma 4's second table for the same tokens, which transformers resizes with the first."""
        name = f"{self.embedding}_per_layer"
        has_same_tokens = name in self.targets and self.targets[name].rows == self.targets[self.embedding].rows
        return name if has_same_tokens else None

    def table_rows(self, vocabulary_size: int) -> dict[str, int]:
        """The rows of each table, under an adapter that has this vocabulary."""
        inputs = filter(None, (self.embedding, self.layer_embedding))
        return dict.fromkeys(inputs, vocabulary_size + self.input_only_tokens) | {self.head: vocabulary_size}

    def find(self, saved_name: str) -> str | None:
        """Our name for a module that was saved inside another wrapper, or without the model's own."""
        if saved_name in self.targets:
            return saved_name
        inner = plain_name(saved_name)
        if inner in self.targets:
            return inner
        prefix = self.embedding.partition(".")[0]
        prefixed = f"{prefix}.{inner}"
        return prefixed if prefixed in self.targets else None


@dataclass(frozen=True)
class Base:
    identity: ModelIdentity
    model_type: str
    modules: Modules
    dtype: torch.dtype
    capabilities: Capabilities
    # Any tensor of the model by its plain name. None if there is none, or it was only in a file that has changed.
    read_tensor: Callable[[str], torch.Tensor | None] = lambda name: None

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def tied_head(self) -> str | None:
        """The head's name, if it shares its weight with the embedding."""
        return self.modules.head if self.modules.tied else None
