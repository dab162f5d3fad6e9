"""How long a prompt and its answer may be."""

from dataclasses import dataclass

from lorakit.base.errors import ContextOverflowError, RequestError
from lorakit.base.settings import DefaultLimit
from lorakit.models.rope import Lengths


@dataclass(frozen=True)
class LengthLimits:
    lengths: Lengths
    kv_cache_tokens: int

    @property
    def most_tokens(self) -> int:
        """Of a prompt and its answer together."""
        return min(self.lengths.context, self.kv_cache_tokens)

    def for_answer(self, prompt_length: int, max_tokens: int | None, min_tokens: int = 0) -> tuple[int, bool]:
        """The limit on the answer, and whether the request runs on LongRoPE's long frequencies throughout."""
        # A limit that the user chose must fit. A default one shrinks to what is left.
        chosen = None if isinstance(max_tokens, DefaultLimit) else max_tokens
        self._check_fit(prompt_length, chosen, "max_tokens")
        if min_tokens:
            self._check_fit(prompt_length, min_tokens, "min_tokens")
        limit = self.most_tokens - prompt_length
        if max_tokens is not None:
            limit = min(limit, max_tokens)

        short_rope = self.lengths.short_rope
        if short_rope is None:
            return limit, False
        # The answer's last token is never computed.
        longest_short_answer = short_rope - prompt_length + 1
        if (chosen or min_tokens or 1) > longest_short_answer:
            return limit, True
        return min(limit, longest_short_answer), False

    def name_the_limit(self, overflow: ContextOverflowError) -> ContextOverflowError:
        """The tokenising code has only a number.

        A user must know if it is the KV cache's, which an option raises.
        """
        if self.kv_cache_tokens < self.lengths.context:
            overflow.args += (" That limit is the size of the KV cache (kv_cache_tokens).",)
        return overflow

    def _check_fit(self, prompt_length: int, chosen: int | None, setting: str) -> None:
        if prompt_length == 0:
            raise RequestError("The prompt is empty. Give some text or token ids.")
        needed = prompt_length + (1 if chosen is None else chosen)
        if needed <= self.most_tokens:
            return
        if chosen == 0:  # it is only scored, classified or embedded
            raise ContextOverflowError(
                f"The prompt has {prompt_length} tokens, but {self._describe_limit()}. Shorten it.",
                prompt_tokens=prompt_length,
                limit=self.most_tokens,
            )
        answer = "one token of answer" if chosen is None else f"{setting}={chosen}"
        left = self.most_tokens - prompt_length
        cure = "Shorten the prompt."
        if left > 0:
            cure = f"Shorten the prompt, or set {setting} to {left} or less."
        raise ContextOverflowError(
            f"A prompt of {prompt_length} tokens and {answer} need {needed} tokens, ",
            f"but {self._describe_limit()}. {cure}",
            prompt_tokens=prompt_length,
            limit=self.most_tokens,
        )

    def _describe_limit(self) -> str:
        if self.kv_cache_tokens < self.lengths.context:
            return f"the KV cache holds {self.kv_cache_tokens} (kv_cache_tokens)"
        return f"the context holds {self.lengths.context}"
