"""Whether a checkpoint is a language model, a classifier, or a decoder without a head."""

import re
from typing import Any

from lorakit.base.errors import AdapterError, ModelError
from lorakit.base.hub import Repository
from lorakit.lora.base import plain_name
from lorakit.lora.keys import CLASSIFIER_HEAD
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.tasks.classifier import ClassifierConfig, ClassifierHead
from lorakit.lora.tasks.pooling import PoolingConfig, read_pooling
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.packing import EMBEDDING, HEAD

# The parts that a decoder has in any family.
_BARE_DECODER_KEY = re.compile(r"^(?=(?:embed_tokens(?:_per_layer)?|per_layer_\w+|layers|(?:embedding_)?norm)\.)")
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForRewardModel", "ForProcessRewardModel")


def with_decoder_prefix(key: str) -> str:
    """A decoder that is saved without a head has no "model." before its keys.

    One that was taken from a model with towers may keep "language_model" in them.
    """
    return _BARE_DECODER_KEY.sub("model.", plain_name(key))


def read_model_capabilities(repository: Repository, config: Any, checkpoint: Checkpoint) -> Capabilities:
    architecture = (config.architectures or [""])[0]
    if architecture.endswith(_OTHER_HEADS):
        raise ModelError(
            repository.label,
            f" is a {architecture}. Only language models, sequence classifiers and embedding models run.",
        )
    try:
        return _read(repository, config, checkpoint, architecture)
    except AdapterError as error:
        raise ModelError(repository.label, " cannot run: ", error) from None


def _read(repository: Repository, config: Any, checkpoint: Checkpoint, architecture: str) -> Capabilities:
    fields = {name: getattr(config, name, None) for name in ("id2label", "label2id", "problem_type")}
    fields["pad_token_id"] = getattr(config.get_text_config(), "pad_token_id", None)
    if "ForSequenceClassification" in architecture:
        _refuse_own_code(config, "AutoModelForSequenceClassification")
        stated = ClassifierConfig.parse(fields)
        head = _read_head(checkpoint, stated, config.get_text_config().hidden_size)
        return Capabilities(frozenset({"classify"}), head, classifier_defaults=stated)

    stated = _stated_in_passing(fields)
    pooling = read_pooling(repository) or PoolingConfig()
    if not _is_headless(checkpoint, architecture, is_text_model=config.get_text_config() is config):
        return Capabilities(pooling=pooling, classifier_defaults=stated)
    _refuse_own_code(config, "AutoModel")
    if pooling.problem:
        raise ModelError(*pooling.problem.args)
    return Capabilities(frozenset({"embed"}), pooling=pooling, classifier_defaults=stated)


def _is_headless(checkpoint: Checkpoint, architecture: str, is_text_model: bool) -> bool:
    """Some embedding models, such as Qwen3's, keep a language model's name in their config."""
    if checkpoint.has_matrix(HEAD):
        return False
    if architecture.endswith("Model") and not architecture.endswith("HeadModel"):
        return True
    return is_text_model and bool(_BARE_DECODER_KEY.match(checkpoint.name_in_file(f"{EMBEDDING}.weight")))


def _stated_in_passing(fields: dict[str, Any]) -> ClassifierConfig:
    """Odd labels in the config of a model that has no classifier's head are no reason to refuse it."""
    try:
        return ClassifierConfig.parse(fields)
    except AdapterError:
        return ClassifierConfig()


def _refuse_own_code(config: Any, auto_class: str) -> None:
    if auto_class in (getattr(config, "auto_map", None) or {}):
        raise AdapterError(f"its {auto_class} is code of its own (auto_map), which lorakit does not run.")


def _read_head(checkpoint: Checkpoint, config: ClassifierConfig, hidden_size: int) -> ClassifierHead:
    weight_key = f"{CLASSIFIER_HEAD}.weight"
    bias_key = f"{CLASSIFIER_HEAD}.bias"
    if weight_key not in checkpoint:
        raise AdapterError(f"it is a classifier, but its head is not the one matrix {weight_key}.")
    outputs = checkpoint.shape_of(weight_key)[0]
    bias = checkpoint.read(bias_key, outputs) if bias_key in checkpoint else None
    return ClassifierHead.of(checkpoint.read(weight_key, outputs, hidden_size), bias, config)
