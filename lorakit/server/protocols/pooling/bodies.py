"""The bodies of /classify and /v1/embeddings, and the jobs that they mean."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lorakit.base.errors import RequestError
from lorakit.base.events import TaskName
from lorakit.server.limits import MOST_PROMPT_CHARACTERS, MOST_TEXTS
from lorakit.server.protocols.bodies import Items, Name, NeutralValues, Prompts, StrictModel, as_batch, without_none
from lorakit.server.protocols.chats import Messages
from lorakit.server.protocols.openai.messages import Message, conversation_of
from lorakit.server.service.protocol import Job, Json


class TextsBody(StrictModel):
    """Texts or token ids as `input`, or one conversation as `messages`."""

    ignored_fields = frozenset({"user", "request_id"})
    neutral_values: ClassVar[NeutralValues] = {"priority": 0, "truncation_side": "right"}
    task: ClassVar[TaskName]
    setting_names: ClassVar[tuple[str, ...]] = (
        "cache_salt",
        "truncate_prompt_tokens",
        "add_generation_prompt",
        "chat_template_kwargs",
        "tools",
    )

    model: Name | None = None
    input: Prompts | None = None
    messages: Messages[Message] | None = None
    cache_salt: Name | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json | None = None
    tools: Items[Json] | None = None

    def job(self) -> Job:
        is_chat = self.messages is not None
        if is_chat == (self.input is not None):
            raise RequestError("Give either input or messages.", field="input")
        if self.add_special_tokens == is_chat:
            raise RequestError(
                "A text always gets its tokenizer's special tokens, and a conversation its template's. "
                "Leave out add_special_tokens, or give token ids.",
                field="add_special_tokens",
            )
        return Job(
            prompts=[self._conversation()] if is_chat else self._texts(),
            model=self.model,
            settings=without_none(self.values_of(self.setting_names)),
            task=self.task,
            chat=is_chat,
        )

    def _conversation(self) -> list[Json]:
        if not self.messages:
            raise RequestError("messages is empty. Give at least one.", field="messages")
        return conversation_of(self.messages)

    def _texts(self) -> list[Any]:
        if self.input is None or self.input == []:
            raise RequestError("input is empty. Give at least one text.", field="input")
        texts = as_batch(self.input)
        if len(texts) > MOST_TEXTS:
            message = f"input has {len(texts)} texts, and the limit is {MOST_TEXTS}. Send it in parts."
            raise RequestError(message, field="input")
        return texts


class ClassifyBody(TextsBody):
    task = "classify"

    use_activation: bool = True  # without it, `probs` holds the logits


class EmbeddingsBody(TextsBody):
    task = "embed"
    neutral_values: ClassVar[NeutralValues] = {
        **TextsBody.neutral_values,
        # vLLM's
        "normalize": True,
        "use_activation": True,
        "embed_dtype": "float32",
        "endianness": "native",
    }
    setting_names = (*TextsBody.setting_names, "pooling", "dimensions", "prompt_name", "prompt")

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Name | None = None
    prompt_name: Name | None = None
    prompt: Annotated[str, Field(max_length=MOST_PROMPT_CHARACTERS)] | None = None
