"""Writes an adapter as the GGUF file that llama.cpp and Ollama load."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import torch

from lorakit.backends.protocol import LoraPair
from lorakit.base.errors import AdapterError, warn
from lorakit.base.outputs import new_file
from lorakit.export.base_model import BaseModel
from lorakit.export.gguf_families import GgufFamily, GgufTensor
from lorakit.export.modelfile import Modelfile
from lorakit.lora.base import Base
from lorakit.lora.config import AdapterConfig
from lorakit.lora.description import task_of
from lorakit.lora.fit import fit_to_base
from lorakit.lora.keys import SavedModule, kinds_of, sort_keys
from lorakit.lora.source import AdapterSource, errors_about, text_files
from lorakit.lora.updates import AdapterContent, build_content
from lorakit.text.template_files import normalize_templates

_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
}
# PEFT saves a head's bias along with the head, so only its values tell whether it was trained.
_BIASES = "saved biases"


@dataclass(frozen=True)
class _Lora:
    tensor: GgufTensor
    pair: LoraPair

    @property
    def alpha(self) -> float:
        """llama.cpp divides alpha by the rank, whatever PEFT did."""
        return self.pair.scale * self.pair.up.shape[1]


def write_gguf(
    source: AdapterSource,
    output: Path,
    model: str | None = None,
    dtype: str | None = None,
    ollama_base: str | None = None,
    allow_unknown_fields: bool = False,
) -> Modelfile:
    """Gives the Modelfile that loads it. `dtype` is float32 by default."""
    config = source.config(allow_unknown_fields)
    with errors_about(source.weights_path):
        modules = sort_keys(source.shapes(), config)
    _check_purpose(source, config, modules)
    kinds = kinds_of(modules, config)
    _check_kinds(kinds)
    with new_file(output) as path:
        base_model = BaseModel(config, model)
        family = GgufFamily(base_model.text_config)
        base = base_model.with_weights() if _BIASES in kinds else base_model.outline()
        tensors = source.tensors(base.tied_head)
        with errors_about(source.weights_path):
            _check_tables(source, config, base)
            # This fetches the base's weights only to see whether a saved table has changed.
            content = build_content(tensors, config, base)
        _check_kinds(list(content.kinds))
        loras = _loras(content, base, family)
        base_model.warn_if_wrong()
        stops = _own_end_tokens(source, base_model, content.vocabulary_size)
        modelfile = Modelfile.of(base.identity, output, stops, ollama_base)
        source.require_unchanged()
        _write(path, loras, family, dtype or "float32")
    return modelfile


def _refuse(what: str) -> AdapterError:
    return AdapterError(
        f"A GGUF adapter cannot hold {what}. Merge it with `lorakit adapters merge`, "
        "and convert the whole model with llama.cpp's convert_hf_to_gguf.py."
    )


def _check_purpose(source: AdapterSource, config: AdapterConfig, modules: list[SavedModule]) -> None:
    if config.invocation:
        raise AdapterError(
            "Activated LoRA cannot be written as GGUF: llama.cpp starts it one token sooner than PEFT does, "
            "and so answers differently. Serve it as it is."
        )
    task = task_of(source, config, modules)
    if task == "classify":
        raise _refuse("a classifier's head (SEQ_CLS)")
    if task == "embed":
        raise _refuse("an embedding model's pooling (FEATURE_EXTRACTION)")


def _check_kinds(kinds: list[str]) -> None:
    unwritable = [kind for kind in kinds if kind != _BIASES]
    if unwritable:
        raise _refuse(" or ".join(unwritable))


def _check_tables(source: AdapterSource, config: AdapterConfig, base: Base) -> None:
    fit = fit_to_base(source.shapes(), config, base)
    if fit.vocabulary_size != base.modules.vocabulary_size:
        raise _refuse("added tokens or a resized embedding")
    for name in (base.modules.embedding, base.modules.head):
        if base.modules.tied and name in fit.modules and fit.modules[name].has_lora:
            raise _refuse(f"LoRA on {name} here, since llama.cpp keeps a tied embedding and head as one tensor")


def _loras(content: AdapterContent, base: Base, family: GgufFamily) -> list[_Lora]:
    loras = []
    for name, target in base.modules.targets.items():
        update = content.updates.get(target.site)
        if update is None:
            continue
        if update.gain_and_shift and update.gain_and_shift[1].any():
            raise _refuse(_BIASES)
        if not update.pairs:
            continue
        if target.site in base.modules.image_sites:
            raise _refuse(f"LoRA on a vision tower or its projector, such as {name}")
        if target.stack or name.endswith((".gate", ".router")):
            raise _refuse(f"LoRA on experts or routers, such as {name}")
        tensor = family.weight_of(name)
        if tensor is None or not tensor.takes_lora:
            raise _refuse(f"LoRA on {name}, which llama.cpp does not apply")
        loras += [_Lora(tensor, pair) for pair in update.pairs]
    return loras


def _own_end_tokens(source: AdapterSource, model: BaseModel, vocabulary_size: int) -> list[str]:
    """llama.cpp takes the tokenizer, the template and the end tokens from the base alone."""
    if not text_files(source.repository):
        return []
    base = model.chat_tokenizer
    own = model.chat_tokenizer_with(source.repository, vocabulary_size)
    # A pad token that was added without a row is in no prompt.
    vocabularies = [
        {text: token for text, token in each.tokenizer.get_vocab().items() if token < vocabulary_size}
        for each in (base, own)
    ]
    if vocabularies[0] != vocabularies[1]:
        raise _refuse("added tokens, or any tokenizer other than the base's")
    if own.template and own.template != normalize_templates(base.tokenizer.chat_template):
        warn(
            "The adapter has a chat template of its own, and a GGUF adapter holds none. Give it to llama.cpp "
            "with --chat-template-file. For Ollama, add a TEMPLATE to the Modelfile."
        )
    stops = [str(own.tokenizer.decode([token])) for token in sorted(own.end_tokens - base.end_tokens)]
    if stops:
        warn(f"The adapter has end tokens of its own. The Modelfile has them: give llama.cpp the stop strings {stops}.")
    return stops


def _write(path: Path, loras: list[_Lora], family: GgufFamily, dtype: str) -> None:
    # The file has one alpha, where 0 means "do not scale". A module with another has the difference in its B.
    alpha = loras[0].alpha or 1.0
    writer = gguf.GGUFWriter(path, family.name)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for lora in loras:
        up = family.reorder_outputs(lora.tensor, lora.pair.up).float() * (lora.alpha / alpha)
        add_matrix(writer, f"{lora.tensor.name}.lora_a", lora.pair.down, dtype)
        add_matrix(writer, f"{lora.tensor.name}.lora_b", up, dtype)
    finish(writer)


def add_matrix(writer: gguf.GGUFWriter, name: str, matrix: torch.Tensor, dtype: str) -> None:
    if not matrix.to(getattr(torch, dtype)).isfinite().all():
        raise AdapterError(f"{name} has values that are too large for {dtype}. Give another --dtype.")
    values = matrix.float().contiguous().numpy()
    writer.add_tensor(name, gguf.quantize(values, _TYPES[dtype]), raw_dtype=_TYPES[dtype])


def finish(writer: gguf.GGUFWriter) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
