"""An adapter's base model as it lies in its files. Nothing is loaded, and weights are fetched only if needed."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakit.base.errors import AdapterError, ModelError, warn
from lorakit.base.hub import ModelIdentity, Repository, is_path
from lorakit.export.shards import StoredTensor, list_tensors, row_slices
from lorakit.lora import quantization
from lorakit.lora.base import BARE_MATRIX, Base, Modules, Target, plain_name, rows_of, ties_head
from lorakit.lora.config import AdapterConfig
from lorakit.lora.experts.names import with_older_leaf
from lorakit.lora.experts.targets import parameter_targets
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.wrong_base import describe_wrong_base
from lorakit.models import towers
from lorakit.models.capabilities import read_model_capabilities, with_decoder_prefix
from lorakit.models.checkpoint import Checkpoint, weight_files
from lorakit.models.config import read_config
from lorakit.models.families import unused_modules
from lorakit.models.foreign.sites import is_embedding, is_linear, is_norm
from lorakit.models.formats import name_full_model
from lorakit.text.loading import TokenizerReader, load_chat_tokenizer
from lorakit.text.tokenizer import ChatTokenizer

_LANGUAGE_MODULES = ("model.layers.", "model.embed_tokens", "model.per_layer_", "model.norm", "lm_head")


class BaseModel:
    def __init__(self, adapter: AdapterConfig, model: str | None) -> None:
        """`model` is a folder or a hub id, or None for the one that the adapter names."""
        name = model or adapter.base_name
        if not name:
            raise AdapterError("The adapter names no base model. Give it with --model.")
        is_implied_id = not model and not is_path(name)
        self._revision = adapter.base_revision if is_implied_id else None
        self._adapter = adapter
        try:
            self.repository = Repository(name, ModelError, self._revision)
            self.config = read_config(self.repository)
        except ModelError as error:
            if model:
                raise
            raise ModelError(error, " That is the base that the adapter names. Give another with --model.") from None
        self.text_config = self.config.get_text_config()
        self.has_vision = self.text_config is not self.config
        self.skeleton = self.build_skeleton(self.config)

    def build_skeleton(self, config: Any) -> Any:
        """transformers' model, with shapes and no values."""
        return towers.build_skeleton(self.repository, config)

    @cached_property
    def shards(self) -> list[dict[str, StoredTensor]]:
        """Each file's tensors, by the name of the parameter that transformers would load them into."""
        self._refuse_quantized()
        name_of = towers.renamer_for(self.skeleton)
        paths = weight_files(self.repository)
        return [{name_of(tensor.key): tensor for tensor in list_tensors(path)} for path in paths]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {name: tensor for shard in self.shards for name, tensor in shard.items()}

    @cached_property
    def chat_tokenizer(self) -> ChatTokenizer:
        return load_chat_tokenizer(self.repository, self.config)

    def chat_tokenizer_with(self, adapter: Repository | None, vocabulary_size: int) -> ChatTokenizer:
        """The one that an engine would use for this adapter."""
        return TokenizerReader(self.chat_tokenizer, self.config).read(adapter, vocabulary_size)

    def warn_if_wrong(self) -> None:
        difference = describe_wrong_base(self._adapter, self._identity())
        if difference:
            warn(f"{difference} Its shapes fit, but it may answer worse than in training.")

    def outline(self) -> Base:
        """As a language model, from the config alone. Biases have no values, and rows are fetched on demand."""
        names = {module: plain_name(name) for name, module in self.skeleton.named_modules()}
        targets: dict[str, Target] = {}
        sites = count()
        for module, name in names.items():
            if of_parameters := parameter_targets(name, module, sites):
                targets |= {each: self._from_files(each, target) for each, target in of_parameters.items()}
            elif isinstance(getattr(module, "weight", None), torch.Tensor):
                targets[name] = self._target(name, module, next(sites))
            if hasattr(module, BARE_MATRIX):
                inner = plain_name(f"{name}.{BARE_MATRIX}").removesuffix(".weight")
                columns, rows = getattr(module, BARE_MATRIX).shape
                read_rows = partial(self._read_rows, inner, True)
                targets[inner] = Target("linear", next(sites), rows, columns, read_rows, transposed=True)
        tower = [target for name, target in targets.items() if not name.startswith(_LANGUAGE_MODULES)]
        modules = Modules(
            targets,
            embedding=names[self.skeleton.get_input_embeddings()],
            head=names[self.skeleton.get_output_embeddings()],
            tied=ties_head(self.config),
            image_sites=frozenset(target.site for target in tower if self.has_vision),
            unused=unused_modules(self.text_config),
        )
        return Base(self._identity(), self.config.model_type, modules, torch.float32, Capabilities())

    def with_weights(self) -> Base:
        """The outline, with what only the weights show."""
        self._refuse_quantized()
        base = self.outline()
        checkpoint = Checkpoint(self.repository, plain_name if self.has_vision else with_decoder_prefix)
        capabilities = read_model_capabilities(self.repository, self.config, checkpoint)
        has_head = "generate" in capabilities.tasks
        targets = dict(base.modules.targets)
        for name, target in targets.items():
            is_stored = has_head or name != base.modules.head
            if target.bias is not None and is_stored and not target.stack:
                targets[name] = replace(target, bias=self.stored(f"{name}.bias").read())
        for stacks in base.modules.stacks.values():
            for stack in filter(attrgetter("has_bias"), stacks.values()):
                for name, target, bias in stack.split(self.stored(f"{stack.name}_bias").read()):
                    targets[name] = replace(target, bias=bias)
        is_tied = base.modules.tied and not self._has_own_head(base.modules)
        modules = replace(base.modules, targets=targets, tied=is_tied)
        return replace(base, modules=modules, capabilities=capabilities)

    def stored(self, name: str) -> StoredTensor:
        tensor = self.tensors.get(name) or self.tensors.get(self._tied_twins.get(name, name))
        if tensor is None:
            raise ModelError(self.repository.label, f" lacks the tensor {name}. Is it a causal language model?")
        expected = self._shapes[name]
        if tensor.shape != expected and not self.is_flipped(name):
            problem = f" has {name} of shape {list(tensor.shape)}, but its config.json says {list(expected)}."
            raise ModelError(self.repository.label, problem)
        return tensor

    def is_flipped(self, name: str) -> bool:
        """Whether this is a stack of Qwen3-VL's experts as published, which transformers transposes on loading."""
        expected = self._shapes[name]
        if self.config.model_type != "qwen3_vl_moe" or len(expected) != 3:
            return False
        experts, rows, columns = expected
        return rows != columns and self.tensors[name].shape == (experts, columns, rows)

    def expert_weight(self, name: str, target: Target) -> str:
        """The name of its tensor, in files that have a module for each expert."""
        for module in (name, with_older_leaf(name)):
            tensor = self.tensors.get(f"{module}.weight")
            if tensor and tensor.shape == (target.rows, target.columns):
                return f"{module}.weight"
        raise ModelError(self.repository.label, f" has no tensor of the right shape for the expert's matrix {name}.")

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {plain_name(name): tuple(tensor.shape) for name, tensor in self.skeleton.state_dict().items()}

    @cached_property
    def _tied_twins(self) -> dict[str, str]:
        """A tied head is usually left out of the files."""
        modules = self.outline().modules
        return {f"{modules.head}.weight": f"{modules.embedding}.weight"} if modules.tied else {}

    def _refuse_quantized(self) -> None:
        kind = quantization.name_in(self.config.to_dict())
        if kind:
            raise ModelError(
                self.repository.label,
                f" is quantised ({kind}), and this needs a base's full weights. Give ",
                *name_full_model(self.repository),
                " with --model, where the adapter will answer somewhat otherwise. Or serve it as it is.",
            )

    def _has_own_head(self, modules: Modules) -> bool:
        """Like transformers, trust a stored head that differs over a config that says it is tied."""
        table = self.stored(f"{modules.embedding}.weight")
        head = self.stored(f"{modules.head}.weight")
        if head is table:
            return False
        return not all(torch.equal(head.read(rows), table.read(rows)) for rows in row_slices(head.shape))

    def _identity(self) -> ModelIdentity:
        return ModelIdentity.of(self.repository.name, self._revision)

    def _target(self, name: str, module: nn.Module, site: int) -> Target:
        weight = module.get_parameter("weight")
        bias = getattr(module, "bias", None)
        if not is_linear(module) and not is_embedding(module):
            return Target("norm" if is_norm(module) else "fixed", site, len(weight), 0, None, bias)
        transposed = isinstance(module, Conv1D)
        rows, columns = weight.T.shape if transposed else weight.shape
        read_rows = partial(self._read_rows, name, transposed)
        if is_embedding(module):
            return Target("embedding", site, rows, columns, read_rows)
        return Target("linear", site, rows, columns, read_rows, bias, transposed=transposed)

    def _from_files(self, name: str, target: Target) -> Target:
        """A target of the skeleton's bare parameters, which have no values."""
        if target.stack:
            return replace(target, unpack=partial(self._read_expert_rows, name, target))
        return replace(target, unpack=partial(self._read_rows, name, False) if target.kind == "linear" else None)

    def _read_expert_rows(self, name: str, target: Target, first: int, count: int) -> torch.Tensor:
        holder, expert, _ = name.rsplit(".", 2)
        stack = f"{holder}.{target.stack}"
        if stack in self.tensors:
            matrix = self.stored(stack).read(slice(int(expert), int(expert) + 1))[0]
            return rows_of(matrix.T if target.transposed or self.is_flipped(stack) else matrix, first, count)
        return rows_of(self.tensors[self.expert_weight(name, target)].read(), first - target.first_row, count)

    def _read_rows(self, name: str, transposed: bool, first: int, count: int) -> torch.Tensor:
        tensor = self.stored(f"{name}.weight")
        rows = slice(first, first + count)
        if transposed:
            return tensor.read()[:, rows].T.float()
        return tensor.read(rows).float()
