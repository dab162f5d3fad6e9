"""The messages of a request, and their blocks. The blocks of an earlier reply are among them, as they were sent."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lorakit.server.protocols.bodies import Items, Name, NeutralValues, StrictModel
from lorakit.server.protocols.transcript import Image, Part, Transcript
from lorakit.server.service.protocol import Json

# Prefixes are cached without being asked for.
CACHE_FIELDS = frozenset({"cache_control"})


class TextBlock(StrictModel):
    ignored_fields = CACHE_FIELDS | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str

    def as_part(self) -> Part:
        return self.text


class InlineSource(StrictModel):
    type: Literal["base64"]
    media_type: Name  # unused, since the engine tells the format from the bytes
    data: str

    def as_url(self) -> str:
        return f"data:image/*;base64,{self.data}"


class UrlSource(StrictModel):
    type: Literal["url"]
    url: str

    def as_url(self) -> str:
        return self.url


def _without_files(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") == "file":
        raise ValueError("This server stores no files, so there is no file_id. Send the content itself.")
    return source


class ImageBlock(StrictModel):
    ignored_fields = CACHE_FIELDS

    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, Field(discriminator="type"), BeforeValidator(_without_files)]

    def as_part(self) -> Part:
        return Image(self.source.as_url())


class TextSource(StrictModel):
    type: Literal["text"]  # and not a PDF
    media_type: Literal["text/plain"]
    data: str


class DocumentBlock(StrictModel):
    ignored_fields = CACHE_FIELDS
    neutral_values: ClassVar[NeutralValues] = {"citations": {"enabled": False}}

    type: Literal["document"]
    source: Annotated[TextSource, BeforeValidator(_without_files)]
    title: str | None = None
    context: str | None = None

    def as_part(self) -> Part:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ThinkingBlock(StrictModel):
    ignored_fields = CACHE_FIELDS | {"signature"}

    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(StrictModel):
    ignored_fields = frozenset({"data"})  # which only its maker can read

    type: Literal["redacted_thinking"]


class ToolUseBlock(StrictModel):
    ignored_fields = CACHE_FIELDS | {"caller"}

    type: Literal["tool_use"]
    id: Name
    name: Name
    input: Json


class ToolResultBlock(StrictModel):
    ignored_fields = CACHE_FIELDS
    neutral_values: ClassVar[NeutralValues] = {"status": "completed"}

    type: Literal["tool_result"]
    tool_use_id: Name
    content: str | Items[Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    def parts(self) -> list[Part]:
        parts: list[Part] = ["Error:"] if self.is_error else []  # templates have no other place for it
        if isinstance(self.content, str):
            return [*parts, self.content]
        return parts + [block.as_part() for block in self.content]


_Block = TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
_SENDERS = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Message(StrictModel):
    ignored_fields = CACHE_FIELDS

    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[_Block, Field(discriminator="type")]]

    def model_post_init(self, context: Any) -> None:
        if isinstance(self.content, str):
            return
        for block in self.content:
            sender = _SENDERS.get(block.type, self.role)
            if sender != self.role:
                raise ValueError(f"A {block.type} block belongs in a message of the {sender}.")

    def add_to(self, transcript: Transcript) -> None:
        if isinstance(self.content, str):
            transcript.add_content(self.role, [self.content])
            return
        for block in self.content:
            match block:
                case TextBlock() | ImageBlock() | DocumentBlock():
                    transcript.add_content(self.role, [block.as_part()])
                case ThinkingBlock():
                    transcript.add_thought(block.thinking)
                case ToolUseBlock():
                    transcript.add_call(block.id, block.name, block.input)
                case ToolResultBlock():
                    transcript.add_result(block.tool_use_id, block.parts())
