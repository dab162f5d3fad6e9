"""How long a prompt and its answer may be."""

from dataclasses import dataclass

from lorakit.base.errors import CONTEXT_OVERFLOW, RequestError
from lorakit.base.settings import DefaultLimit
from lorakit.models.rope import Lengths


@dataclass(frozen=True)
class LengthLimits:
    lengths: Lengths
    pool_tokens: int

    def for_answer(self, prompt_length: int, wanted: int | None) -> tuple[int, bool]:
        """The limit on the answer, and whether the request runs on LongRoPE's long frequencies throughout."""
        chosen = None if isinstance(wanted, DefaultLimit) else wanted
        left, short = self._left_after(prompt_length, chosen), self.lengths.short_rope
        limit = left if wanted is None else min(wanted, left)
        if short is None:
            return limit, False
        # The answer's last token is never computed.
        if prompt_length + max((chosen or 0) - 1, 0) > short:
            return limit, True
        return min(limit, short - prompt_length + 1), False

    def _left_after(self, prompt_length: int, chosen: int | None) -> int:
        if prompt_length == 0:
            raise RequestError("The prompt is empty. Give some text or token ids.")
        left, needed = min(self.lengths.context, self.pool_tokens) - prompt_length, 1 if chosen is None else chosen
        if needed <= left:
            return left
        limit = f"the context holds {self.lengths.context}"
        if self.pool_tokens < self.lengths.context:
            limit = f"the K/V pool holds {self.pool_tokens} (kv_cache_tokens)"
        answer = "one token of answer" if chosen is None else f"max_tokens={chosen}"
        cure = f"Shorten the prompt, or set max_tokens to {left} or less." if left > 0 else "Shorten the prompt."
        raise RequestError(
            f"A prompt of {prompt_length} tokens and {answer} need {prompt_length + needed} tokens, ",
            f"but {limit}. {cure}",
            code=CONTEXT_OVERFLOW,
        )
