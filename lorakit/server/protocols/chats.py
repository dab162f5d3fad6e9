"""What the bodies of the three chat APIs share: the engine's own settings, and those of the template."""

from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BeforeValidator, Field

from lorakit.base.settings import Sampling
from lorakit.server.protocols.bodies import Name, StrictModel, without_none
from lorakit.server.service.protocol import Json
from lorakit.text.messages import check_message_count

# Each API has its own way to ask for these, or none. Every other setting of the engine is a field of the same name.
_ASKED_FOR_OTHERWISE = ("n", "logprobs", "top_logprobs", "prompt_logprobs", "json_schema")
ENGINE_SETTINGS = [name for name in Sampling.declared() if name not in _ASKED_FOR_OTHERWISE]

_Item = TypeVar("_Item")


def _count_first(messages: Any) -> Any:
    """The engine would refuse too many as well, but only after each had been validated here."""
    if isinstance(messages, list):
        check_message_count(len(messages))
    return messages


Messages: TypeAlias = Annotated[list[_Item], Field(fail_fast=True), BeforeValidator(_count_first)]


class TemplateFields(StrictModel):
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | Name | None = None
    add_generation_prompt: bool | None = None

    def template_settings(self, variables: Json, continues_by_default: bool = False) -> Json:
        """`variables` are what the API's own fields mean. Those that the request gives by name override them."""
        continues = self.continue_final_message
        if continues is None:
            continues = continues_by_default and not self.add_generation_prompt
        opens_turn = self.add_generation_prompt
        if opens_turn is None:
            opens_turn = not continues
        return {
            "chat_template_kwargs": variables | (self.chat_template_kwargs or {}),
            "continue_final_message": continues,
            "add_generation_prompt": opens_turn,
        }


def thinking_variables(is_on: bool | None, effort: Name | None) -> Json:
    """Templates have settled on these two names. One that reads neither has no way to be told."""
    return without_none({"enable_thinking": is_on, "reasoning_effort": effort})


def effort_variables(effort: Name | None) -> Json:
    """For OpenAI's APIs, where the effort also says whether to think at all."""
    if effort is None:
        return {}
    return thinking_variables(effort != "none", effort)
