"""SmolLM3: Llama's blocks, with windows, and with some layers that have no RoPE."""

from lorakit.models.families.base import stated_layer_types
from lorakit.models.families.llama import Llama


class SmolLM3(Llama):
    def layer_types(self) -> list[str]:
        return stated_layer_types(self.config)

    def uses_rope(self, index: int) -> bool:
        return bool(self.config.no_rope_layers[index])  # despite the name, 1 there means RoPE

    def obstacle(self) -> str | None:
        if len(self.config.no_rope_layers) < self.config.num_hidden_layers:
            return "its no_rope_layers has fewer entries than it has layers"
        return super().obstacle()
