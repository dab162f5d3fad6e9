"""The small files of a merged model: its config, tokenizer, chat template and end tokens."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lorakit.base.files import read_json
from lorakit.base.hub import Repository, read_fields
from lorakit.base.hub_cache import GENERATION_FILE
from lorakit.export.base_model import BaseModel
from lorakit.export.shards import write_json
from lorakit.lora.folder_state import NAMED_TEMPLATES
from lorakit.lora.tasks.files import MODEL_CONFIG, TASK_FILES
from lorakit.lora.tasks.pooling import read_pooling
from lorakit.text.loading import TOKENIZER_FILES, find_vocabulary
from lorakit.text.template_files import TEMPLATE_FILES
from lorakit.text.tokenizer import ChatTokenizer, Templates

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Older versions of transformers kept the template in these, and other programs look there first.
_FILES_WITH_A_TEMPLATE = ("tokenizer_config.json", "processor_config.json")


def write_config(folder: Path, model: BaseModel, text_changes: Mapping[str, Any], dtype: str | None) -> None:
    """Edits the base's own file. Saving it through transformers would rename fields that other programs read."""
    fields = read_fields(model.repository, MODEL_CONFIG)
    fields.get("text_config", fields).update(text_changes)
    # A vision model repeats some of its language model's fields, and has its own say on tying.
    for name, value in text_changes.items():
        if name in fields or name == "tie_word_embeddings":
            fields[name] = value
    if dtype:
        _set_dtype(fields, dtype)
        fields["dtype"] = dtype
    write_json(folder / MODEL_CONFIG, fields)


def write_tokenizer(folder: Path, model: BaseModel, adapter: Repository | None, chat_tokenizer: ChatTokenizer) -> None:
    """With the template. Whatever the adapter lacks is the base's, as in an engine."""
    base_tokenizer = model.chat_tokenizer.tokenizer
    if model.has_vision:
        _copy(model.repository, _PROCESSOR_FILES, folder)

    template = chat_tokenizer.template
    if adapter and find_vocabulary(adapter):
        if chat_tokenizer.tokenizer is base_tokenizer:
            # Trainers no longer save SentencePiece's file, which llama.cpp's converter needs.
            _copy(model.repository, ["tokenizer.model"], folder)
        _copy(adapter, TOKENIZER_FILES, folder)
        template = template or base_tokenizer.chat_template
    else:
        _copy(model.repository, TOKENIZER_FILES, folder)
    if template:
        _write_template(folder, template)
    else:
        _copy(model.repository, TEMPLATE_FILES, folder)


def write_generation_config(
    folder: Path, model: BaseModel, adapter: Repository | None, end_tokens: frozenset[int]
) -> None:
    generation = read_fields(model.repository, GENERATION_FILE) | read_fields(adapter, GENERATION_FILE)
    stated = generation.get("eos_token_id")
    stated_tokens = set(stated) if isinstance(stated, list) else {stated}
    if end_tokens and stated_tokens != end_tokens:
        generation["eos_token_id"] = sorted(end_tokens)
        generation.pop("_from_model_config", None)  # with which transformers may go back to config.json's
    write_json(folder / GENERATION_FILE, generation)


def write_pooling(folder: Path, model: BaseModel, adapter: Repository | None) -> None:
    """sentence-transformers' files, if either has them."""
    owner = adapter if adapter and read_pooling(adapter) else model.repository
    _copy(owner, (name for name in TASK_FILES if name != MODEL_CONFIG), folder)


def _set_dtype(fields: dict[str, Any], dtype: str) -> None:
    for name, value in fields.items():
        if name in ("dtype", "torch_dtype"):
            fields[name] = dtype
        elif isinstance(value, dict):
            _set_dtype(value, dtype)


def _write_template(folder: Path, template: Templates) -> None:
    named = template if isinstance(template, dict) else {"default": template}
    for name, source in named.items():
        path = folder / "chat_template.jinja"
        if name != "default":
            path = folder / NAMED_TEMPLATES / f"{name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, "utf-8")
    for name in _FILES_WITH_A_TEMPLATE:
        path = folder / name
        if path.exists():
            fields = read_json(path)
            fields.pop("chat_template", None)
            write_json(path, fields)


def _copy(repository: Repository, names: Iterable[str], folder: Path) -> None:
    for name in names:
        if path := repository.file(name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
