"""Finds what an adapter is for, in its files or in the live model, and else in its base."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.base.hub import Repository, read_fields
from lorakit.lora.source import AdapterSource, errors_about
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.tasks.classifier import ClassifierConfig, ClassifierHead, named_labels
from lorakit.lora.tasks.files import MODEL_CONFIG
from lorakit.lora.tasks.pooling import read_pooling
from lorakit.lora.updates import AdapterContent


def read_capabilities(
    source: AdapterSource,
    content: AdapterContent,
    base: Capabilities,
    tokenizer: PreTrainedTokenizerBase,
    tokenizer_files: Repository | None,
) -> Capabilities:
    """`tokenizer` is the one that the adapter runs with, and `tokenizer_files` where it may have its own."""
    if "embed" in content.tasks:
        pooling = read_pooling(source.repository)
        if pooling is None:
            return Capabilities(content.tasks, pooling=base.pooling)
        if pooling.problem:
            raise pooling.problem
        return Capabilities(frozenset({"embed"}), pooling=pooling)
    if "classify" not in content.tasks:
        return Capabilities(content.tasks)
    if not content.classifier_head:
        return base

    weight = content.classifier_head["weight"]
    fields = model_fields(source)
    with errors_about(source.label):
        config = _with_defaults(ClassifierConfig.parse(fields), base.classifier_defaults, len(weight))
        if "pad_token_id" not in fields:
            # A trainer copies its tokenizer's pad token into the model's config, and saves only the tokenizer.
            pad_token = _saved_pad_token(tokenizer_files, tokenizer)
            if pad_token is None:
                pad_token = base.classifier_defaults.pad_token
            config = replace(config, pad_token=pad_token)
        head = ClassifierHead.of(weight, content.classifier_head.get("bias"), config)
    return Capabilities(content.tasks, head)


def model_fields(source: AdapterSource) -> dict[str, Any]:
    """The config of the model that the adapter was trained in, as far as it has been kept."""
    fields = read_fields(source.repository, MODEL_CONFIG)
    if source.live:
        config = source.live.model.config
        fields = config.to_dict()
        fields["pad_token_id"] = getattr(config.get_text_config(), "pad_token_id", None)
    with errors_about(source.label):
        labels = named_labels(source.fields)
    if labels:
        fields["id2label"] = dict(enumerate(labels))
    return fields


def _with_defaults(own: ClassifierConfig, base: ClassifierConfig, outputs: int) -> ClassifierConfig:
    """A base's labels are for an adapter with as many outputs, as they are in PEFT."""
    if own.labels or (base.labels and len(base.labels) != outputs):
        return own
    return replace(own, labels=base.labels, problem_type=own.problem_type or base.problem_type)


def _saved_pad_token(repository: Repository | None, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """From the files, since the base's tokenizer stands in for one that differs only in its padding."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = read_fields(repository, name).get("pad_token")
        if isinstance(token, Mapping):
            token = token.get("content")
        if isinstance(token, str):
            return _id_of(token, tokenizer)
    return None


def _id_of(token: str, tokenizer: PreTrainedTokenizerBase) -> int | None:
    index = tokenizer.convert_tokens_to_ids(token)
    if isinstance(index, int) and tokenizer.convert_ids_to_tokens(index) == token:
        return index
    return None  # a token that it lacks gets the id of its unknown token
