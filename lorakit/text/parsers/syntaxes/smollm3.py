"""SmolLM3 writes Hermes' syntax. Its template only asks for that, and shows no call itself."""

from typing import Any

from lorakit.text.parsers.syntaxes.hermes import HERMES_CALL, Hermes


class SmolLM3(Hermes):
    name = "SmolLM3"

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        return HERMES_CALL.search(prompts) is not None

    def tool_variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """Its first templates read only this name."""
        return {"xml_tools": tools}
