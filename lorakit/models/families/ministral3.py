"""Ministral 3: Mistral, with queries that grow a little after each stretch of its original context."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models import rope
from lorakit.models.families.mistral import Mistral

_GROWTH = "llama_4_scaling_beta"
_LENGTH = "original_max_position_embeddings"


class Ministral3(Mistral):
    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        parameters = rope.parameters_of(self.config)
        style = super().make_style(layer_type, uses_rope)
        return replace(style, query_growth=parameters[_GROWTH], growth_length=parameters[_LENGTH])

    def obstacle(self) -> str | None:
        parameters = rope.parameters_of(self.config)
        length = parameters.get(_LENGTH)
        if not isinstance(parameters.get(_GROWTH), int | float) or not isinstance(length, int) or length < 1:
            return f"its rope_parameters need a number as {_GROWTH}, and a positive whole one as {_LENGTH}"
        return super().obstacle()
