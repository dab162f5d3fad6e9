"""The tokens without which some kinds of adapter do nothing, so that `verify` would test nothing of them."""

from lorakit.lora.config import AdapterConfig

_MOST_TRAINED_TOKENS = 16
# They go in after so many of a prompt's own, so that most of it is computed under their effect.
_INSERTION_POINT = 4


def with_adapter_tokens(prompt: list[int], config: AdapterConfig) -> list[int]:
    """With an activated LoRA's invocation, and the tokens whose rows were trained."""
    trained = {token for tokens in config.trainable_tokens.values() for token in tokens}
    inserted = [*config.invocation, *sorted(trained)[:_MOST_TRAINED_TOKENS]]
    return [*prompt[:_INSERTION_POINT], *inserted, *prompt[_INSERTION_POINT:]]
