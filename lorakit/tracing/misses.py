"""Why a prompt got no more from the prefix cache than it did."""

from dataclasses import dataclass

from lorakit.base.events import AdmitEvent, Event, EvictEvent, FinishEvent
from lorakit.tracing.header import Header
from lorakit.tracing.prefix_match import Likeness, Prompt, Units
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.wording import adapter_phrase, counted, short_id

_TOKENS_BEFORE, _TOKENS_AFTER = 6, 10
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Miss:
    admit: AdmitEvent
    before: list[Event]  # all that the trace holds from before that admission
    header: Header
    vocabulary: Vocabulary
    dropped: int

    def explain(self) -> list[str]:
        if certain := self._by_rule() or self._by_eviction():
            return [certain]
        return [*self._by_likeness(), *self._doubts()]

    def _by_rule(self) -> str | None:
        admit, block = self.admit, self.header.block_tokens
        if not admit.prefix_caching:
            return "Prefix caching is off."
        if admit.scores_prompt:
            return "It asked for prompt_logprobs, and scoring a prompt means computing all of it."
        if admit.reusable_tokens == 0:
            return f"The prompt is too short: the cache holds blocks of {block} tokens, and the last token is computed."
        if admit.cached_tokens >= admit.reusable_tokens:
            return f"That is a full hit: the cache holds blocks of {block} tokens, and the last token is computed."
        return None

    def _by_eviction(self) -> str | None:
        for event in reversed(self.before):
            if isinstance(event, EvictEvent) and self.admit.missed_key in event.block_keys:
                had = f"Request {short_id(event.owner_request_id)} had cached the block at token {self._position}"
                if event.reason == "cleared":
                    return f"{had}, but the cache was cleared at step {event.step}."
                return (
                    f"{had}, but it was evicted at step {event.step} for request {short_id(event.request_id)}. "
                    "A larger kv_cache_tokens would keep more."
                )
        return None

    def _by_likeness(self) -> list[str]:
        prompt = Prompt(self.admit, self.header.block_tokens)
        finishes = {event.request_id: event for event in self.before if isinstance(event, FinishEvent)}
        admissions = (event for event in self.before if isinstance(event, AdmitEvent) and not event.resumed)
        earlier = [prompt.compare(admit, finishes.get(admit.request_id)) for admit in admissions]
        if holders := [each for each in earlier if each.shared_tokens >= self._position + self.header.block_tokens]:
            return [self._same_tokens(max(reversed(holders), key=self._closeness))]
        nearest = prompt.nearest(earlier)
        if nearest is None:
            return [self._first_seen()]
        if nearest.other_image:
            request, position = short_id(nearest.admit.request_id), nearest.shared_tokens
            return [f"It starts as request {request} did, but from token {position} on depends on another image."]
        lines = self._continues(nearest) if nearest.ended else self._differs(nearest)
        if prompt.rest_is_alike(nearest):
            lines.append("Most of what follows is the same in both. Put what changes last, and the rest can be reused.")
        if not nearest.same_cache:
            lines.append(f"That request also ran {self._other_cache(nearest.admit)}.")
        return lines

    @property
    def _position(self) -> int:
        return self.admit.cached_tokens

    def _closeness(self, other: Likeness) -> tuple[bool, bool, bool, int]:
        same_name, same_salt = other.admit.adapter == self.admit.adapter, other.admit.salt == self.admit.salt
        return other.same_cache, same_name, same_salt, other.shared_tokens

    def _same_tokens(self, other: Likeness) -> str:
        began = f"Request {short_id(other.admit.request_id)} began with the same {other.shared_tokens:,} tokens"
        if other.same_cache:
            return f"{began}, but was stopped or preempted before it had computed the block at token {self._position}."
        return f"{began}, but ran {self._other_cache(other.admit)}. Such requests share nothing in the cache."

    def _other_cache(self, other: AdmitEvent) -> str:
        ours, reasons = self.admit, []
        if other.adapter_version != ours.adapter_version and other.adapter == ours.adapter:
            versions = f"{short_id(other.adapter_version)}, not {short_id(ours.adapter_version)}"
            reasons.append(f"on another version of {adapter_phrase(ours.adapter)} ({versions})")
        elif other.adapter_version != ours.adapter_version:
            reasons.append(f"on another adapter ({adapter_phrase(other.adapter)}, not {adapter_phrase(ours.adapter)})")
        if other.salt != ours.salt:
            reasons.append("with another salt (cache_salt)")
        return " and ".join(reasons)

    def _first_seen(self) -> str:
        if self._position:
            return f"The hit came from a request outside this trace. From token {self._position} on, it is first seen."
        start = "like it" if self.header.text else f"with the same {self.header.block_tokens} tokens"
        return f"The prompt is first seen here: no earlier one in the trace starts {start}."

    def _continues(self, other: Likeness) -> list[str]:
        shared = f"the {other.shared_tokens:,} tokens that request {short_id(other.admit.request_id)} computed"
        return [f"It starts with {shared}{'' if self.header.text else ' in full blocks'}. The rest is first seen here."]

    def _differs(self, other: Likeness) -> list[str]:
        position, request = other.shared_tokens, f"(request {short_id(other.admit.request_id)})"
        if not self.header.text:
            where = f"between tokens {position} and {position + self.header.block_tokens - 1}"
            return [f"It differs from an earlier prompt {request} {where}. The trace has no text to show."]
        part = "prompt" if position < len(other.admit.prompt_token_ids) else "answer"
        shared, theirs = self._around(other.units, position)
        _, ours = self._around(self.admit.prompt_token_ids, position)
        lead = f"{shared!r} then " if shared else ""
        lines = [
            f"It differs from an earlier {part} {request} at token {position}:",
            f"  earlier:  {lead}{theirs!r}",
            f"  this one: {lead}{ours!r}",
        ]
        if theirs.startswith(ours) or ours.startswith(theirs):
            lines.append("The text there is the same, but it is split into other tokens.")
        return lines

    def _around(self, tokens: Units, position: int) -> tuple[str, str]:
        """The text before and from a position. A character that lies across it goes to the second."""
        start = max(0, position - _TOKENS_BEFORE)
        before = self.vocabulary.spell(map(int, tokens[start:position])).rstrip(_INCOMPLETE)
        whole = self.vocabulary.spell(map(int, tokens[start : position + _TOKENS_AFTER]))
        after = whole[len(before) :]
        return before.lstrip(_INCOMPLETE), after.rstrip(_INCOMPLETE) or after

    def _doubts(self) -> list[str]:
        unseen = "so it cannot tell whether this prompt was cached before that and then evicted"
        if self.dropped:
            return [f"The trace has dropped its oldest {counted(self.dropped, 'event')}, {unseen}."]
        if self.header.first_step:
            return [f"The trace began at step {self.header.first_step}, after other requests had run, {unseen}."]
        return []
