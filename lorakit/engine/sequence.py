"""All the lasting state of one request."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lorakit.base.batch import OwnCache, StateSlots
from lorakit.base.errors import LorakitError
from lorakit.base.events import FinishReason, short
from lorakit.base.sampling import Choice
from lorakit.base.settings import Sampling
from lorakit.display.wording import adapter_label
from lorakit.results import Completion, Delta

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lorakit.engine.images.prompt import PromptImages
    from lorakit.engine.tasks.task import Task
    from lorakit.lora.memory import Lease
    from lorakit.text.grammars.grammar import Grammar
    from lorakit.text.stream import TextStream
    from lorakit.text.thoughts.gate import ThoughtGate


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """One prompt and its answer. The fields are grouped by who sets them."""

    # Intake, which makes it.
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    max_tokens: int
    end_tokens: frozenset[int]
    sampling: Sampling
    seed: int
    adapter: str | dict[str, float] | None
    lease: Lease | None
    adapter_start: int  # an activated LoRA leaves the tokens before this to the base
    vocabulary_size: int
    long_rope: bool  # whether it runs on LongRoPE's long frequencies
    text: TextStream  # turns the answer's tokens into text, and watches for stop strings
    id: str
    tokenizer: PreTrainedTokenizerBase
    task: Task | None = None  # classifying or embedding. Without one, it generates
    grammar: Grammar | ThoughtGate | None = None
    is_shadow: bool = False  # a draft model's copy of a request, which only reads the grammar
    images: PromptImages | None = None
    adapter_load_seconds: float = 0.0
    submitted_at: float = field(default_factory=time.perf_counter)

    # The call that submits it.
    index: int = 0  # its place in that call's batch
    deliver: Callable[[Delta], None] = lambda delta: None
    streaming: bool = False
    is_awaited: bool = False  # so no blocked caller will run steps for it
    # The first token that prompt_logprobs scores. Those before it may come from the cache.
    score_from: int = 1
    # Shown each step's logits, with the positions of the tokens that they predict. It must keep no reference.
    watch_logits: Callable[[range, Any], None] | None = None

    # The cache manager.
    computed: int = 0  # how many tokens have their keys and values in `blocks`
    blocks: list[int] = field(default_factory=list)  # of the KV cache
    window_blocks: list[int] = field(default_factory=list)  # the same, for the layers with a window
    block_keys: list[bytes] = field(default_factory=list)
    own_cache: OwnCache = field(default_factory=OwnCache)

    # The scheduler.
    cached_tokens: int | None = None  # from the cache at its first admission, and None until then
    reused_tokens: int = 0  # the same, at its last admission
    queued_at: float = field(default_factory=time.perf_counter)

    # The stepper.
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float | None] = field(default_factory=list)  # from `score_from` on
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)  # indices of its accepted guesses
    takes_drafts: bool = True
    delivered: int = 0  # how many tokens of the answer have gone out in deltas
    first_token_seconds: float | None = None
    finished: bool = False
    error: LorakitError | None = None  # why it failed. Completion.error is its message

    @property
    def adapter_name(self) -> str | None:
        """The adapter as events name it."""
        return adapter_label(self.adapter) if isinstance(self.adapter, dict) else self.adapter

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_output_position(self) -> int:
        """The first position whose output is still needed. A cache hit must not skip it."""
        if self.task:
            return min(self.task.positions.start, len(self.tokens) - 1)
        return self.first_logit_position

    @property
    def first_logit_position(self) -> int:
        """The first position whose logits are still needed."""
        next_scored = self.score_from + len(self.prompt_logprobs)
        if self.sampling.prompt_logprobs and next_scored < self.prompt_length:
            return next_scored - 1
        return len(self.tokens) - 1

    def add_prompt_scores(self, scores: list[Choice]) -> None:
        for score in scores:
            self.prompt_logprobs.append(score.logprob)
            if score.top_logprobs is not None:
                self.prompt_top_logprobs.append(score.top_logprobs)

    def append(self, choice: Choice) -> FinishReason | None:
        """Add a token to the answer, and say whether that ends it."""
        if self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self.submitted_at
        self.tokens.append(choice.token)
        if choice.logprob is not None:
            self.logprobs.append(choice.logprob)
        if choice.top_logprobs is not None:
            self.top_logprobs.append(choice.top_logprobs)
        if choice.token in self.end_tokens:
            self.text.push_special(choice.token)  # a stop string may end with it
            return "stop"
        if self.text.push(choice.token, may_stop=self.generated > self.sampling.min_tokens):
            return "stop"
        if self.grammar:
            self.grammar.advance(choice.token)
        return "length" if self.generated >= self.max_tokens else None

    def take_delta(self, completion: Completion | None = None) -> Delta:
        """What the answer has gained since the last delta."""
        start = self.delivered
        self.delivered = self.generated
        return Delta(
            index=self.index,
            text=self.text.take(),
            reasoning=self.text.thought.take() if self.text.thought else "",
            tool_calls=self.text.calls.take(self.id),
            token_ids=self.tokens[self.prompt_length + start :],
            logprobs=self.logprobs[start:] if self.sampling.logprobs else None,
            top_logprobs=self.top_logprobs[start:] if self.sampling.top_logprobs else None,
            completion=completion,
        )

    def finish(self, reason: FinishReason, error: LorakitError | None = None) -> Completion:
        self.finished = True
        self.error = error
        thumbnails = self.images.thumbnails if self.images else []
        adapter_version = short(self.lease.digest) if self.lease else None
        # A caller may keep its stream, and this with it. That must not keep the adapter's weights.
        self.lease = None
        self.images = None
        self.grammar = None
        self.text.flush()
        reasoning = self.text.thought.whole() if self.text.thought else ""
        prompt_logprobs = None
        prompt_top_logprobs = None
        if self.sampling.prompt_logprobs:
            unscored = [None] * self.score_from  # nothing predicts the first token
            prompt_logprobs = [*unscored, *self.prompt_logprobs]
            if self.sampling.top_logprobs:
                prompt_top_logprobs = [*unscored, *self.prompt_top_logprobs]
        return Completion(
            id=self.id,
            text=self.text.whole(),
            reasoning=reasoning or None,
            reasoning_tokens=self.text.thought_tokens,
            stop_string=self.text.stop_string,
            token_ids=self.tokens[self.prompt_length :],
            token_texts=self.text.shares(self.generated),
            drafted=self.drafted,
            prompt_token_ids=self.tokens[: self.prompt_length],
            finish_reason=reason,
            adapter=self.adapter,
            adapter_version=adapter_version,
            cached_tokens=self.cached_tokens or 0,
            first_token_seconds=self.first_token_seconds,
            total_seconds=time.perf_counter() - self.submitted_at,
            logprobs=self.logprobs if self.sampling.logprobs else None,
            top_logprobs=self.top_logprobs if self.sampling.top_logprobs else None,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            tool_calls=self.text.calls.whole(self.id),
            error=str(error) if error else None,
            _thumbnails=thumbnails,
        )


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens from `start` to `stop` of a sequence, to be computed in one step.

    `drafts` are guesses that follow the sequence's last token, and the span may reach into them.
    """

    sequence: Sequence
    start: int
    stop: int
    drafts: tuple[int, ...] = ()
    state: StateSlots | None = None  # from the cache manager, just before it runs

    @property
    def token_ids(self) -> list[int]:
        tokens = self.sequence.tokens
        first_draft = max(0, self.start - len(tokens))
        return [*tokens[self.start : self.stop], *self.drafts[first_draft:]]

    @property
    def is_decoding(self) -> bool:
        return self.sequence.generated > 0 and self.start == len(self.sequence.tokens) - 1

    def with_drafts(self, drafts: list[int]) -> Span:
        return Span(self.sequence, self.start, self.stop + len(drafts), tuple(drafts))

    @property
    def hidden_positions(self) -> range:
        """Those whose hidden states the sequence's task still needs."""
        task = self.sequence.task
        if task is None:
            return range(0)
        return range(max(self.start, task.positions.start), min(self.stop, task.positions.stop))

    @property
    def logit_positions(self) -> range:
        if self.sequence.task:
            return range(0)
        return range(max(self.start, self.sequence.first_logit_position), self.stop)
