"""What a request may cost the others. docs/server.md states these limits."""

from dataclasses import dataclass

from lorakit.base.errors import LorakitError

MOST_BODY_BYTES = 64 * 2**20  # room for photos, in base64
MOST_BYTES_HELD = 4 * MOST_BODY_BYTES  # for all requests together
MOST_NESTING = 64
MOST_VALUES = 500_000
MOST_COPIES = 128  # answers to one prompt
MOST_ANSWERS = 256  # prompts times copies
MOST_TEXTS = 2048  # to classify or to embed, as at OpenAI
MOST_TOKENS_IN_TEXTS = 1_000_000  # of one request. All wait in memory, at about 40 bytes each
MOST_PROMPT_CHARACTERS = 2**16  # of the prompt that goes before each text to embed
MOST_ALTERNATIVES = 20
# Each takes about 90 bytes until its reply has been sent.
MOST_LOGPROBS = 4_000_000  # for the prompts of a request, and again for its answers
MOST_LOGPROBS_HELD = 2 * MOST_LOGPROBS  # for the prompts of all requests together
MOST_CHARACTERS_TO_TOKENIZE = 2**20
MOST_TOKENS_TO_TOKENIZE = 500_000  # each takes the tokenizer about 600 bytes, and an emoji can be four
FETCH_SECONDS = 10.0
STALL_SECONDS = 30.0  # for which a client may send nothing of its body, or read nothing of its reply


class OverloadedError(LorakitError):
    """A request that the server can take once others have ended."""


@dataclass
class Capacity:
    """An amount that all requests share. Only the event loop may use it."""

    limit: int
    unit: str
    used: int = 0

    def take(self, amount: int) -> None:
        # An idle server takes anything, or a large request would be told to retry for ever.
        if self.used and self.used + amount > self.limit:
            raise OverloadedError(f"The server is at its limit of {self.limit} {self.unit}. Try again shortly.")
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount
