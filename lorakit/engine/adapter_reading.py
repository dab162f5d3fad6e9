"""Builds the reader of a model's adapters."""

from dataclasses import replace

from lorakit.base.hooks import Hooks
from lorakit.base.hub import ModelIdentity
from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.lora.base import Base
from lorakit.lora.memory import AdapterMemory
from lorakit.lora.reader import VersionReader
from lorakit.models.loading import Model
from lorakit.text.loading import TokenizerReader


def make_reader(model: Model, options: EngineOptions, hooks: Hooks) -> VersionReader:
    backend = model.decoder.backend
    limit = options.adapter_memory or sizes.default_adapter_bytes(model.decoder)
    identity = replace(ModelIdentity.of(model.name, options.revision), quantize=options.quantize)
    return VersionReader(
        backend=backend,
        base=Base(
            identity, model.config.model_type, model.modules, backend.dtype, model.capabilities, model.read_tensor
        ),
        base_tokens=len(model.chat_tokenizer.tokenizer),
        chat_tokenizers=TokenizerReader(model.chat_tokenizer, model.config),
        memory=AdapterMemory(limit, hooks),
        evicts_named=options.adapter_memory is not None,
        allow_unknown_fields=options.allow_unknown_fields,
    )
