"""RoPE frequencies from a transformers config, and the lengths up to which they hold."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorakit.base.errors import Detail, ModelError, first_line

KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
FULL_ATTENTION = "full_attention"
_UNUSABLE = "The rope_parameters in the model's config.json cannot be used"


class Frequencies(NamedTuple):
    short: torch.Tensor
    long: torch.Tensor  # differs only with LongRoPE
    amplitude: float


NO_ROPE = Frequencies(torch.empty(0), torch.empty(0), 1.0)


@dataclass(frozen=True)
class Lengths:
    context: int
    short_rope: int | None = None  # LongRoPE has other frequencies for sequences longer than this


def parameters_of(config: Any, layer_type: str = FULL_ATTENTION) -> dict[str, Any]:
    """A config has one set of parameters, or one for each type of layer, or none."""
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    return parameters.get(layer_type, parameters) or {}


def frequencies(config: Any, layer_type: str, rotary_size: int) -> Frequencies:
    """`rotary_size` is for plain RoPE. For the others, transformers reads it from the config."""
    try:
        found = _compute_frequencies(config, layer_type, rotary_size)
        is_finite = found.short.isfinite().all() and found.long.isfinite().all() and abs(found.amplitude) < 1e6
    except Exception as error:  # transformers only warns of such parameters, and then fails in many ways
        raise ModelError(f"{_UNUSABLE}: ", Detail(first_line(error)), ".") from error
    if not is_finite:
        raise ModelError(f"{_UNUSABLE}: they give numbers that are too large, or NaN.")
    return found


def _compute_frequencies(config: Any, layer_type: str, rotary_size: int) -> Frequencies:
    parameters = parameters_of(config, layer_type)
    kind = parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, rotary_size, 2, dtype=torch.float32) / rotary_size
        plain = 1.0 / parameters["rope_theta"] ** exponents
        return Frequencies(plain, plain, 1.0)

    compute = ROPE_INIT_FUNCTIONS[kind]
    options = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    short, amplitude = compute(config, **options)
    if kind != "longrope":
        return Frequencies(short, short, amplitude)
    long, _ = compute(config, seq_len=parameters["original_max_position_embeddings"] + 1, **options)
    return Frequencies(short, long, amplitude)


def lengths(config: Any) -> Lengths:
    parameters = parameters_of(config)
    context = max(config.max_position_embeddings, _scaled_context(config, parameters))
    if parameters.get("rope_type") == "longrope":
        return Lengths(context, parameters["original_max_position_embeddings"])
    return Lengths(context)


def _scaled_context(config: Any, parameters: dict[str, Any]) -> int:
    """Scaling stretches the original context by its factor.

    Model cards say to add the scaling and to leave max_position_embeddings alone, so that field
    may still hold the original length.
    """
    stated: int = config.max_position_embeddings
    original = parameters.get("original_max_position_embeddings") or stated
    scaled = int(original * (parameters.get("factor") or 1))
    match parameters.get("rope_type"):
        case "yarn":
            return scaled
        case "linear":
            # Gemma 3 scales one type of layer, and states the length that results.
            is_per_layer_type = FULL_ATTENTION in config.rope_parameters
            return stated if is_per_layer_type else scaled
        case "llama3" | "longrope":
            # Where these state a longer context, that is the one they were trained for. Llama
            # 3.2's factor would give twice as much.
            return stated if stated > original else scaled
    # Dynamic RoPE changes every frequency with each token past the stated length, so that an
    # answer would depend on how its prompt was cut into chunks.
    return stated
