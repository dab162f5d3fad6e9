"""How a GRPO trainer is told to sample, as an engine's settings."""

from typing import Any

from lorakit.base.errors import RequestError
from lorakit.base.settings import Sampling

# A trainer's `generation_kwargs` are transformers' or vLLM's. Ours have vLLM's names.
_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation")
# For any other, such as top_k, None turns it off.
_CANNOT_BE_TURNED_OFF = ("seed", "temperature")
_NEVER = -1e9  # as a bias


def sampling_of(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    given = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "stop_token_ids": trainer.eos_token_ids,
        "suppress_tokens": _image_tokens(trainer.model),
        "seed": args.seed,
    }
    for name, value in (args.generation_kwargs or {}).items():
        is_unset = value is None and name in _CANNOT_BE_TURNED_OFF
        if name not in _WITHOUT_EFFECT and not is_unset:
            given[_OUR_NAMES.get(name, name)] = value

    if not given.pop("do_sample", True):
        given["temperature"] = 0
    if isinstance(given["stop_token_ids"], int):
        given["stop_token_ids"] = [given["stop_token_ids"]]
    if suppressed := given.pop("suppress_tokens"):
        given["logit_bias"] = dict(given.get("logit_bias") or {}) | dict.fromkeys(suppressed, _NEVER)
    if unknown := given.keys() - Sampling.declared().keys():
        raise RequestError(f"generation_kwargs has {min(unknown)}, which lorakit does not have. Leave it out.")
    return given


def _image_tokens(model: Any) -> list[int]:
    """In an answer, one would stand for an image that is not there. Some heads cannot write it anyway."""
    token = getattr(model.config, "image_token_id", None)
    can_write = token is not None and token < model.config.get_text_config().vocab_size
    return [token] if token is not None and can_write else []
