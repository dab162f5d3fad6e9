"""The settings of a request that classifies or embeds."""

from dataclasses import dataclass, replace

from lorakit.base.checks import Checker
from lorakit.base.declaration import setting
from lorakit.base.settings import CHAT_SETTINGS, RequestSettings
from lorakit.base.value_types import BOOLEAN, TEXT, choice, whole

POOLING_MODES = ("last", "mean")
TO_THE_LIMIT = -1


def _parse_truncation(check: Checker, name: str, value: object) -> int:
    count = check.whole(name, value, TO_THE_LIMIT)
    if count == 0:
        raise check.refuse(name, f"at least 1, or {TO_THE_LIMIT} for as many as fit", value)
    return count


@dataclass(frozen=True)
class TextSettings(RequestSettings):
    """How a text or a conversation becomes tokens."""

    truncate_prompt_tokens: int | None = setting(
        None,
        replace(whole(TO_THE_LIMIT), parse=_parse_truncation),
        "Keep only so many of a text's first tokens. -1 keeps as many as the model takes.",
        shown="a text that is too long is refused",
    )
    add_generation_prompt: bool | None = setting(
        None,
        BOOLEAN,
        "End a conversation with the opening of an assistant's turn.",
        shown="off",
    )


@dataclass(frozen=True)
class EmbeddingSettings(RequestSettings):
    """How hidden states become one vector. Each default is in sentence-transformers' files, if there are any."""

    pooling: str | None = setting(
        None,
        choice(*POOLING_MODES),
        "last takes the last token's hidden state, and mean the mean of all tokens'.",
        shown="what the model's files say, or else last",
    )
    dimensions: int | None = setting(
        None,
        whole(1),
        "Keep only so many of the first dimensions, for a model that was trained for that (Matryoshka).",
        shown="all",
    )
    prompt_name: str | None = setting(
        None,
        TEXT,
        "Put one of the model's own prompts before each text, such as query.",
        shown="the model's default prompt, if it has one",
    )
    prompt: str | None = setting(
        None,
        TEXT,
        "Put this before each text instead.",
    )


# These mean what they mean in a chat.
SHARED_WITH_CHAT = ("adapter", "images", "system", "tools", "chat_template_kwargs", "cache_salt")

CLASSIFY_SETTINGS = {**{name: CHAT_SETTINGS[name] for name in SHARED_WITH_CHAT}, **TextSettings.declared()}
EMBED_SETTINGS = {**CLASSIFY_SETTINGS, **EmbeddingSettings.declared()}
