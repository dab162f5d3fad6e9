"""The items of a response's `input`. The items of an earlier `output` are among them, just as they were sent."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lorakit.server.protocols.bodies import Items, Name, NeutralValues, StrictModel, refused
from lorakit.server.protocols.openai.messages import ImageDetail
from lorakit.server.protocols.responses.tools import qualified_name
from lorakit.server.protocols.transcript import Image, Part, Transcript

NOTHING_IS_STORED = "This server stores nothing. Send the whole conversation as input, with the earlier output items."


class TextPart(StrictModel):
    ignored_fields = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "text"]
    text: str

    def as_part(self) -> Part:
        return self.text


class RefusalPart(StrictModel):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Part:
        return self.refusal


class ImagePart(StrictModel):
    ignored_fields = frozenset({"prompt_cache_breakpoint"})

    type: Literal["input_image"]
    file_id: Annotated[None, refused("This server stores no files. Give image_url, as a data URL.")] = None
    image_url: str
    detail: ImageDetail | None = None

    def as_part(self) -> Part:
        return Image(self.image_url)


Content = str | Items[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


def _parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part.as_part() for part in content]


class MessageItem(StrictModel):
    ignored_fields = frozenset({"id", "status", "phase"})

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_content(self.role, _parts(self.content))


class ThoughtPart(StrictModel):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(StrictModel):
    ignored_fields = frozenset({"id", "status", "encrypted_content"})  # only its maker can read the last

    type: Literal["reasoning"]
    content: Items[ThoughtPart] = Field(default_factory=list)
    summary: Items[ThoughtPart] = Field(default_factory=list)

    def add_to(self, transcript: Transcript) -> None:
        for part in self.content or self.summary:
            transcript.add_thought(part.text)


class CallItem(StrictModel):
    ignored_fields = frozenset({"id", "status", "caller", "parsed_arguments"})
    neutral_values: ClassVar[NeutralValues] = {"async": False, "async_": False}

    type: Literal["function_call"]
    call_id: Name
    name: Name
    namespace: Name | None = None
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, qualified_name(self.namespace, self.name), self.arguments)


class ResultItem(StrictModel):
    ignored_fields = frozenset({"id", "status", "caller", "name", "namespace"})

    type: Literal["function_call_output"]
    call_id: Name
    output: Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, _parts(self.output))


def _with_type(item: Any) -> Any:
    """A message may leave its type out, and so may a reference, which has only an id."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type")
    if kind is None:
        kind = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    if kind == "item_reference":
        raise ValueError(f"An item_reference cannot be followed. {NOTHING_IS_STORED}")
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
