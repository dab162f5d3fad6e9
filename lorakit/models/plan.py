"""How a model will run, decided from its config. What cannot run is thus refused before its download."""

from dataclasses import dataclass, replace
from typing import Any

from lorakit.base.errors import OptionError
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions
from lorakit.lora import quantization
from lorakit.models import rope, towers
from lorakit.models.checkpoint import WeightFormat
from lorakit.models.formats import choose_format

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# For a model whose config gives no length. With ALiBi or a recurrent state, there is no last position.
_UNSTATED_CONTEXT = 2**20
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Their positions start after the padding token's id, and each needs a row of their table.
_COUNT_FROM_PADDING = (
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


@dataclass(frozen=True)
class ModelPlan:
    obstacle: str | None  # why it is not on the fast path
    obstacle_to_images: str | None
    weight_format: WeightFormat | None
    quantization: str | None  # the option `quantize`, or how the checkpoint is quantised
    lengths: rope.Lengths


def plan_model(repository: Repository, config: Any, options: EngineOptions) -> ModelPlan:
    weight_format = choose_format(repository, config, options.quantize)
    obstacle = towers.obstacle(config)
    if obstacle and options.backend in ("cpu", "cuda"):
        raise OptionError(f"backend={options.backend!r} cannot be used: {obstacle}.")
    if obstacle and options.quantize == "int8":
        raise OptionError(f"quantize='int8' cannot be used: {obstacle}.")
    return ModelPlan(
        obstacle,
        _obstacle_to_images(repository, config),
        weight_format,
        quantization.name_in(config.to_dict()) or options.quantize,
        _lengths(config.get_text_config(), options.max_model_len, is_foreign=obstacle is not None),
    )


def _obstacle_to_images(repository: Repository, config: Any) -> str | None:
    obstacle = towers.obstacle_to_images(config)
    if obstacle or any(map(repository.file, _PROCESSOR_FILES)):
        return obstacle
    # A model that was tuned on text is often saved with only its tokenizer.
    return f"it has no {_PROCESSOR_FILES[0]}. Save its processor beside it with save_pretrained"


def _lengths(config: Any, wanted: int | None, is_foreign: bool) -> rope.Lengths:
    lengths = _lengths_of_any_model(config) if is_foreign else rope.lengths(config)
    cause = ""
    if is_foreign and lengths.short_rope:
        lengths = rope.Lengths(lengths.short_rope)
        cause = " Past that, transformers' layers would switch LongRoPE for a whole batch at once."
    elif rope.parameters_of(config).get("rope_type") == "dynamic":
        cause = " Past that, dynamic RoPE would make an answer depend on how it is batched."
    if wanted is None:
        return lengths
    if wanted > lengths.context:
        raise OptionError(
            f"max_model_len is {wanted}, but the model's context is {lengths.context} tokens.{cause}",
            field="max_model_len",
        )
    return replace(lengths, context=wanted)


def _lengths_of_any_model(config: Any) -> rope.Lengths:
    if config.model_type in _COUNT_FROM_PADDING:
        return rope.Lengths(config.max_position_embeddings - (config.pad_token_id or 0) - 1)
    stated = [getattr(config, name, None) or 0 for name in _CONTEXT_FIELDS]
    if stated[0] > 0:
        return rope.lengths(config)
    return rope.Lengths(next((length for length in stated if length > 0), _UNSTATED_CONTEXT))
