"""The messages of a chat. Only what is listed here reaches the engine, which in Python would also take paths."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from lorakit.server.http.json_limits import check_embedded
from lorakit.server.protocols.bodies import Items, NeutralValues, StrictModel
from lorakit.server.service.protocol import Json

# All of these mean every tile that the model takes. "low" would be a smaller image, so it is refused.
ImageDetail = Literal["auto", "high", "original"]


class ImageUrl(StrictModel):
    url: str
    detail: ImageDetail | None = Field(None, exclude=True)


class TextPart(StrictModel):
    ignored_fields = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class ImagePart(StrictModel):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class Message(StrictModel):
    # Most of these come back with a reply that is appended as it is.
    ignored_fields = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    neutral_values: ClassVar[NeutralValues] = {"tool_calls": []}

    role: str
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Json] | None = None
    tool_call_id: str | None = None

    def arguments_texts(self) -> Iterator[str]:
        """Those of its calls, which are JSON inside a string."""
        for call in self.tool_calls or ():
            function = call.get("function")
            if isinstance(function, dict) and isinstance(function.get("arguments"), str):
                yield function["arguments"]


def conversation_of(messages: list[Message]) -> list[Json]:
    """As the engine takes it."""
    check_embedded(text for message in messages for text in message.arguments_texts())
    return [message.model_dump(exclude_none=True) for message in messages]
