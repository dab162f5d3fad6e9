"""An adapter that is still in memory: a PeftModel, or the Trainer that holds one."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from lorakit.base.errors import AdapterError, first_line
from lorakit.base.hub import Repository
from lorakit.lora.files import Tensors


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

    def copy_tensors(self) -> Tensors:
        from peft import get_peft_model_state_dict

        name = self._active_adapter()
        try:
            # With the tables, which may have been resized. Rows that equal the base's are dropped later.
            tensors = get_peft_model_state_dict(self.model, adapter_name=name, save_embedding_layers=True)
            return {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        except (RuntimeError, NotImplementedError, KeyError) as error:
            raise AdapterError(f"The live model's weights cannot be copied: {first_line(error)}.") from error

    @contextmanager
    def saved_tokenizer(self) -> Iterator[Repository | None]:
        """Read from files, a live tokenizer gives what its checkpoint will give, and later changes do not reach it."""
        if self.tokenizer is None:
            yield None
            return
        with tempfile.TemporaryDirectory(prefix="lorakit-tokenizer-") as folder:
            try:
                self.tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library raises a bare Exception
                raise AdapterError(f"The live tokenizer cannot be copied: {first_line(error)}.") from error
            yield Repository(folder, AdapterError)

    def _active_adapter(self) -> str:
        # A property of a PeftModel, and a method of a transformers model that has had add_adapter.
        active = self.model.active_adapters
        names = active() if callable(active) else active
        if len(names) != 1:
            raise AdapterError(f"The live model has {len(names)} active adapters. Choose one with set_adapter(name).")
        return str(names[0])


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
