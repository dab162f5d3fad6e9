"""An adapter that is still in memory: a PeftModel, or the Trainer that holds one."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from lorakit.base.errors import AdapterError, first_line
from lorakit.base.hub import Repository
from lorakit.lora.files import Tensors
from lorakit.lora.live.base_changes import BaseChanges, gathered
from lorakit.lora.live.tokenizer import save_tokenizer

_OF_AN_ADAPTER = re.compile(r"\.(?P<container>lora_\w+|modules_to_save|trainable_tokens_delta)\.(?P<adapter>[^.]+)")


def is_live(source: object) -> bool:
    return _is_trainer(source) or hasattr(_unwrap(source), "peft_config")


@dataclass(frozen=True)
class LiveAdapter:
    model: Any
    tokenizer: Any  # or a processor, or None for the base's

    @classmethod
    def of(cls, source: Any, tokenizer: object) -> Self:
        model = source
        if _is_trainer(source):
            model = source.model
            tokenizer = _trainers_tokenizer(source) if tokenizer is None else tokenizer
        model = _unwrap(model)
        if not hasattr(model, "peft_config"):
            raise AdapterError("The Trainer's model has no adapter. Wrap it with peft.get_peft_model first.")
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            kind = type(tokenizer).__name__
            raise AdapterError(f"tokenizer must be a transformers tokenizer or processor, not a {kind}.")
        return cls(model, tokenizer)

    def config_fields(self) -> dict[str, Any]:
        """As they would be after saving and reading."""
        config = self.model.peft_config[self._active_adapter()]
        fields: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=_as_json))
        return fields

    def copy_tensors(self, base_changes: BaseChanges | None = None) -> Tensors:
        """The adapter's, and with `base_changes` those of its base that differ from the engine's."""
        name = self._active_adapter()
        try:
            tensors, base_weights = _split(self.model.state_dict(keep_vars=True), name)
            if base_changes:
                tensors |= self._without_merged(base_changes.find(base_weights))
            return {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        except (RuntimeError, NotImplementedError, KeyError) as error:
            raise AdapterError(f"The live model's weights cannot be copied: {first_line(error)}.") from error

    @contextmanager
    def saved_tokenizer(self) -> Iterator[Repository | None]:
        """Read from files, a live tokenizer gives what its checkpoint will give, and later changes do not reach it."""
        if self.tokenizer is None:
            yield None
            return
        saved = save_tokenizer(self.tokenizer)  # held, since its folder goes with it
        yield Repository(saved.folder, AdapterError)

    def _without_merged(self, changed: Tensors) -> Tensors:
        """After `merge_adapter`, a weight holds its LoRA until `unmerge_adapter`. The adapter must not act twice."""
        if not changed:
            return changed
        layers = [module for module in self.model.modules() if vars(module).get("merged_adapters")]
        merged = {id(parameter) for layer in layers for parameter in layer.parameters()}
        return {key: tensor for key, tensor in changed.items() if id(tensor) not in merged}

    def _active_adapter(self) -> str:
        # A property of a PeftModel, and a method of a transformers model that has had add_adapter.
        active = self.model.active_adapters
        names = active() if callable(active) else active
        if len(names) != 1:
            raise AdapterError(f"The live model has {len(names)} active adapters. Choose one with set_adapter(name).")
        return str(names[0])


def _split(state: Tensors, adapter: str) -> tuple[Tensors, Tensors]:
    """One adapter's tensors, and those of the base that it does not replace.

    PEFT's own function for this takes several times as long as all the rest of a load.
    """
    own = {}
    base = {}
    for key, tensor in state.items():
        owner, plain_key = _owner_of(key)
        if owner is None:
            base[plain_key] = tensor
        elif owner == adapter:
            own[plain_key] = gathered(tensor)
    return own, {key: tensor for key, tensor in base.items() if key not in own}


@lru_cache(maxsize=16384)  # each load has the same keys
def _owner_of(key: str) -> tuple[str | None, str]:
    """The adapter that a tensor belongs to, if any. A saved module's copy and its original get the same key."""
    match = _OF_AN_ADAPTER.search(key)
    if match is None:
        return None, key.replace(".original_module.", ".")
    if match["container"] == "modules_to_save":
        key = key[: match.start()] + key[match.end() :]
    return match["adapter"], key


def _is_trainer(source: object) -> bool:
    """By its attributes, since importing the class takes seconds."""
    return hasattr(source, "processing_class") and hasattr(source, "model")


def _trainers_tokenizer(trainer: Any) -> object:
    """The one that it would save in a checkpoint."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(getattr(trainer, "data_collator", None), "tokenizer", None)


def _unwrap(model: Any) -> Any:
    """The model inside torch.compile, DistributedDataParallel or DeepSpeed's engine."""
    children = getattr(model, "_modules", {})
    for name in ("_orig_mod", "module"):
        if name in children:
            return _unwrap(children[name])
    return model


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
