"""Why a prompt got no more from the prefix cache than it did."""

from dataclasses import dataclass

from lorakit.base.events import AdmitEvent, Event, EvictEvent, FinishEvent
from lorakit.display.wording import adapter_phrase, counted, short_id
from lorakit.tracing.header import Header
from lorakit.tracing.prefix_match import EarlierRequest, PromptMatcher, Units
from lorakit.tracing.vocabulary import Vocabulary

# How much is quoted on each side of a difference.
_TOKENS_BEFORE = 6
_TOKENS_AFTER = 10
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_REORDER = "Most of what follows is the same in both. Put what changes last, and the rest can be reused."


@dataclass(frozen=True)
class CacheMiss:
    admit: AdmitEvent
    earlier_events: list[Event]  # all that the trace holds from before that admission
    header: Header
    vocabulary: Vocabulary
    dropped: int

    def explain(self) -> list[str]:
        if not self.admit.stranded_tokens:
            return self._why_no_more_blocks()
        if self._position >= self.admit.reusable_tokens:
            return self._why_stranded()
        return [*self._why_stranded(), *self._why_no_more_blocks()]

    def _why_stranded(self) -> list[str]:
        """Why the hit ends before the cached blocks do."""
        missing = "a snapshot of the recurrent state"
        if self.admit.lacking == "window":
            missing = "the last blocks of the layers with a sliding window"
        opening = f"Its first {self._position:,} tokens had been computed before, but it lacked {missing} there"
        lines = [f"{opening}. So {counted(self.admit.stranded_tokens, 'token')} ran again."]
        if event := self._eviction_of_stranded():
            lines.append(f"Request {short_id(event.owner_request_id)} had kept that, {_fate(event)}")
        else:
            lines.append("That is kept at only some places. From now on, this is one of them.")
        return lines

    def _eviction_of_stranded(self) -> EvictEvent | None:
        """The latest that took something from which a longer hit could have resumed."""
        matcher = PromptMatcher(self.admit, self.header.block_tokens)
        earlier = self._earlier_requests(matcher)
        shared_tokens = {each.admit.request_id: each.shared_tokens for each in earlier if each.shares_cache}
        for event in reversed(self.earlier_events):
            if not (isinstance(event, EvictEvent) and event.cache == self.admit.lacking):
                continue
            useful_stop = min(self._position, shared_tokens.get(event.owner_request_id, 0))
            if event.start < useful_stop and event.stop > self.admit.cached_tokens:
                return event
        return None

    def _why_no_more_blocks(self) -> list[str]:
        certain_cause = self._by_rule() or self._by_eviction()
        if certain_cause:
            return [certain_cause]
        return [*self._by_earlier_requests(), *self._caveats()]

    @property
    def _position(self) -> int:
        """Of the first token whose block was not cached."""
        return self.admit.cached_tokens + self.admit.stranded_tokens

    def _by_rule(self) -> str | None:
        admit = self.admit
        block_tokens = self.header.block_tokens
        rule = f"the cache holds blocks of {block_tokens} tokens, and the last token is computed"
        if not admit.prefix_caching:
            return "Prefix caching is off."
        if admit.scores_prompt and admit.cached_tokens >= admit.reusable_tokens:
            if admit.task == "embed":
                return "It pools by the mean, so every token that it pools is computed."
            if admit.reusable_tokens:
                return "That is a full hit: the tokens that are scored must be computed."
            return "It asked for prompt_logprobs, and scoring a prompt means computing all of it."
        if admit.reusable_tokens == 0:
            return f"The prompt is too short: {rule}."
        if admit.cached_tokens >= admit.reusable_tokens:
            return f"That is a full hit: {rule}."
        return None

    def _by_eviction(self) -> str | None:
        for event in reversed(self.earlier_events):
            if isinstance(event, EvictEvent) and event.cache == "kv" and self.admit.missed_key in event.block_keys:
                owner = short_id(event.owner_request_id)
                return f"Request {owner} had cached the block at token {self._position}, {_fate(event)}"
        return None

    def _by_earlier_requests(self) -> list[str]:
        matcher = PromptMatcher(self.admit, self.header.block_tokens)
        earlier = self._earlier_requests(matcher)

        end_of_missed_block = self._position + self.header.block_tokens
        with_that_block = [each for each in earlier if each.shared_tokens >= end_of_missed_block]
        if with_that_block:
            closest = max(reversed(with_that_block), key=self._closeness)  # of equals, the latest
            return [self._same_tokens(closest)]

        nearest = matcher.nearest(earlier)
        if nearest is None:
            return [self._first_seen()]
        if nearest.differs_by_image:
            return [self._other_image(nearest)]
        lines = [self._continues(nearest)] if nearest.is_prefix else self._differs(nearest)
        if matcher.rest_is_alike(nearest):
            lines.append(_REORDER)
        if not nearest.shares_cache:
            lines.append(f"That request also ran {self._why_not_shared(nearest.admit)}.")
        return lines

    def _earlier_requests(self, matcher: PromptMatcher) -> list[EarlierRequest]:
        events = self.earlier_events
        finishes = {event.request_id: event for event in events if isinstance(event, FinishEvent)}
        admits = [event for event in events if isinstance(event, AdmitEvent) and not event.resumed]
        return [matcher.compare(admit, finishes.get(admit.request_id)) for admit in admits]

    def _closeness(self, other: EarlierRequest) -> tuple[bool, bool, bool, int]:
        same_name = other.admit.adapter == self.admit.adapter
        same_salt = other.admit.salt == self.admit.salt
        return other.shares_cache, same_name, same_salt, other.shared_tokens

    def _same_tokens(self, other: EarlierRequest) -> str:
        request_id = short_id(other.admit.request_id)
        opening = f"Request {request_id} began with the same {other.shared_tokens:,} tokens"
        if other.shares_cache:
            block = f"the block at token {self._position}"
            return f"{opening}, but was stopped or preempted before it had computed {block}."
        reason = self._why_not_shared(other.admit)
        return f"{opening}, but ran {reason}. Such requests share nothing in the cache."

    def _why_not_shared(self, theirs: AdmitEvent) -> str:
        ours = self.admit
        our_adapter = adapter_phrase(ours.adapter)
        reasons = []
        if theirs.adapter_version != ours.adapter_version:
            if theirs.adapter == ours.adapter:
                their_version = short_id(theirs.adapter_version)
                versions = f"{their_version}, not {short_id(ours.adapter_version)}"
                reasons.append(f"on another version of {our_adapter} ({versions})")
            else:
                their_adapter = adapter_phrase(theirs.adapter)
                reasons.append(f"on another adapter ({their_adapter}, not {our_adapter})")
        if theirs.salt != ours.salt:
            reasons.append("with another salt (cache_salt)")
        return " and ".join(reasons)

    def _first_seen(self) -> str:
        if self._position:
            rest = f"From token {self._position} on, it is first seen."
            return f"The hit came from a request outside this trace. {rest}"
        start = "like it"
        if not self.header.text:
            start = f"with the same {self.header.block_tokens} tokens"
        return f"The prompt is first seen here: no earlier one in the trace starts {start}."

    def _other_image(self, other: EarlierRequest) -> str:
        return (
            f"It starts as request {short_id(other.admit.request_id)} did, "
            f"but from token {other.shared_tokens} on depends on another image."
        )

    def _continues(self, other: EarlierRequest) -> str:
        request_id = short_id(other.admit.request_id)
        shared = f"the {other.shared_tokens:,} tokens that request {request_id} computed"
        if not self.header.text:
            shared += " in full blocks"
        return f"It starts with {shared}. The rest is first seen here."

    def _differs(self, other: EarlierRequest) -> list[str]:
        position = other.shared_tokens
        request = f"(request {short_id(other.admit.request_id)})"
        if not self.header.text:
            last = position + self.header.block_tokens - 1
            return [
                f"It differs from an earlier prompt {request} between tokens {position} and "
                f"{last}. The trace has no text to show.",
            ]
        part = "prompt" if position < len(other.admit.prompt_token_ids) else "answer"
        shared, theirs = self._text_around(other.units, position)
        _, ours = self._text_around(self.admit.prompt_token_ids, position)
        lead = f"{shared!r} then " if shared else ""
        lines = [
            f"It differs from an earlier {part} {request} at token {position}:",
            f"  earlier:  {lead}{theirs!r}",
            f"  this one: {lead}{ours!r}",
        ]
        if theirs.startswith(ours) or ours.startswith(theirs):
            lines.append("The text there is the same, but it is split into other tokens.")
        return lines

    def _text_around(self, tokens: Units, position: int) -> tuple[str, str]:
        """The text before a position, and from it on. A character across it goes to the second."""
        start = max(0, position - _TOKENS_BEFORE)
        before = self.vocabulary.decode(map(int, tokens[start:position]))
        before = before.rstrip(_PART_OF_A_CHARACTER)
        whole = self.vocabulary.decode(map(int, tokens[start : position + _TOKENS_AFTER]))
        after = whole[len(before) :]
        return before.lstrip(_PART_OF_A_CHARACTER), after.rstrip(_PART_OF_A_CHARACTER) or after

    def _caveats(self) -> list[str]:
        doubt = "so it cannot tell whether this prompt was cached before that and then evicted"
        if self.dropped:
            return [f"The trace has dropped its oldest {counted(self.dropped, 'event')}, {doubt}."]
        first_step = self.header.first_step
        if first_step:
            return [f"The trace began at step {first_step}, after other requests had run, {doubt}."]
        return []


def _fate(event: EvictEvent) -> str:
    if event.reason == "cleared":
        return f"but the cache was cleared at step {event.step}."
    return (
        f"but it was evicted at step {event.step} for request "
        f"{short_id(event.request_id)}. A larger kv_cache_tokens would keep more."
    )
