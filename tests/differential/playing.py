"""Plays a case's history on one engine, a step at a time, and counts what happened on the way."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import tiny
from differential import answers
from differential.books import check_adapters, check_caches
from differential.cases import CLASSIFIERS, Ask, Cancel, ClearCache, Load, Steps, Unload, draw

from lorakit import Engine
from lorakit.base.batch import NO_BLOCK
from lorakit.engine.loop.streams import Inbox

WARNINGS = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft"),
    pytest.mark.filterwarnings("ignore:.*transformers' own layers"),
]
_MOST_STEPS = 5000  # far more than any history needs


def check_seed(seed, base):
    """Gives the counts of what happened. A failure carries the case."""
    case = draw(seed)
    try:
        return _check(case, base)
    except Exception as error:
        error.add_note(str(case))
        raise


def expected_of(family):
    """What must happen in a few cases of this family. Otherwise they would pass without testing much."""
    expected = {"mixed batch", "preemption", "cancellation", "swap in flight", "chunked prompt"}
    if not family.checkpoints:  # which PEFT reads only with their libraries
        expected.add("equal to PEFT")
    if "own_cache" not in family.traits:
        expected |= {"hit", "eviction", "accepted draft", "rejected draft"}
    by_trait = {"windows": "freed window", "state": "snapshot read", "images": "hit after an image"}
    return expected | {by_trait[trait] for trait in family.traits & set(by_trait)}


def _check(case, base):
    questions = answers.ask_alone(case, base)
    tokens = int(case.room * max(question.length for question in questions))
    options = case.weights | case.options | {"speculative": base.speculative(case), "kv_cache_tokens": max(16, tokens)}
    if case.evicts_adapters:
        options["adapter_memory"] = _largest_need(case, base)
    with Engine(base.checkpoint(case.checkpoint), device="cpu", **options) as engine:
        seen = _Player(case, base, engine, questions).play()
        tiny.assert_nothing_held(engine)

    comparable = [ask for ask in case.asks if answers.has_oracle(case, ask, questions[ask.number])]
    for ask in random.Random(case.seed).sample(comparable, min(2, len(comparable))):
        answers.check_against_peft(case, base, ask, questions[ask.number])
        seen["equal to PEFT"] += 1
    return +seen


def _largest_need(case, base):
    """The least memory for adapters with which each request can run."""
    registry = base.cold_engine(case)._core.registry
    sizes = {kind: registry.resolve(kind).weights.nbytes for kind in case.kinds}
    blends = [sum(sizes[kind] for kind in ask.kind) for ask in case.asks if isinstance(ask.kind, dict)]
    return max([*sizes.values(), *blends])


@dataclass
class _Flight:
    """A request that has been submitted and has not ended."""

    ask: Ask
    inbox: Inbox
    expects_right_guesses: bool
    streamed: dict = field(default_factory=dict)  # the deltas so far, by copy


class _Player:
    def __init__(self, case, base, engine, questions):
        self.case = case
        self.base = base
        self.engine = engine
        self.questions = questions
        self.driver = engine._core.driver
        self.flights = {}  # by the number of the ask
        self.events = []  # of the last step
        self.seen = Counter()
        engine.on("*", self.events.append)

    def play(self):
        for action in self.case.history:
            self._act(action)
            self._settle()
        self._act(Steps(_MOST_STEPS))
        assert not self.flights, f"Requests {list(self.flights)} never end."
        return self.seen

    def _act(self, action):
        match action:
            case Ask():
                self._submit(action)
            case Steps(count):
                for _ in range(count):
                    if not self.flights:
                        break
                    self.driver.post(self.driver.stepper.step)
                    self._settle()
            case Cancel(number) if number in self.flights:
                self.flights[number].inbox.cancel()
            case Load(name, kind):
                self._note_swap(name)
                source = self.base.adapter(kind)
                has_draft = self.case.has_draft_adapters and kind not in CLASSIFIERS
                self.engine.load_adapter(name, source, draft=source if has_draft else None)
            case Unload(name):
                self._note_swap(name)
                self.engine.unload_adapter(name)
            case ClearCache():
                self.engine.clear_cache()

    def _submit(self, ask):
        case, question = self.case, self.questions[ask.number]
        call = answers.prepare(self.engine, ask.task, question.prompt, question.settings | {"adapter": ask.adapter})
        # No answer shows whether the draft model's own caches are right. But if it is the model, it cannot miss.
        has_same_weights = ask.adapter is None or (isinstance(ask.adapter, str) and case.has_draft_adapters)
        has_same_input = not ask.images and call.sequences[0].grammar is None
        is_twin = case.drafter == "itself" and case.is_exact and has_same_weights and has_same_input
        self.flights[ask.number] = _Flight(ask, Inbox(call, streaming=ask.number % 2 == 0), is_twin)
        self.flights[ask.number].inbox.submit()

    def _note_swap(self, name):
        for flight in self.flights.values():
            if name in (flight.ask.adapter or ""):
                flight.expects_right_guesses = False
                self.seen["swap in flight"] += 1

    def _settle(self):
        self._watch_step()
        for flight in list(self.flights.values()):
            self._read(flight)
        check_caches(self.engine)
        if not self.case.evicts_adapters:
            check_adapters(self.engine)

    def _watch_step(self):
        seen, traits = self.seen, self.case.family.traits
        by_id = {each.id: (flight, each) for flight in self.flights.values() for each in flight.inbox.call.sequences}
        spans = [event for event in self.events if event.kind in ("prefill", "decode")]
        seen["mixed batch"] += len({event.adapter for event in spans}) > 1
        for event in self.events:
            flight, sequence = by_id.get(event.request_id, (None, None))
            if event.kind == "admit" and event.cached_tokens:
                seen["hit"] += 1
                seen["hit after a preemption"] += event.resumed
                seen["snapshot read"] += "state" in traits
                seen["hit after an image"] += any(start < event.cached_tokens for start in event.image_positions)
            elif event.kind == "prefill":
                seen["chunked prompt"] += event.start > event.reused_tokens
            elif event.kind == "decode":
                seen["freed window"] += NO_BLOCK in sequence.window_blocks
            elif event.kind == "draft":
                is_rejected = event.accepted < event.proposed and not sequence.finished
                assert not (is_rejected and flight.expects_right_guesses), f"The model guessed itself wrong: {event}"
                seen["accepted draft"] += event.accepted > 0
                seen["rejected draft"] += is_rejected
            seen["preemption"] += event.kind == "preempt"
            seen["eviction"] += event.kind == "evict" and event.reason == "full" and event.cache != "adapter"
            seen["evicted adapter"] += event.kind == "evict" and event.cache == "adapter"
        self.events.clear()

    def _read(self, flight):
        inbox = flight.inbox
        while inbox._deltas:
            delta = inbox.pop()
            flight.streamed.setdefault(delta.index, []).append(delta)
            if delta.completion:
                self._check_answer(flight, delta.index, delta.completion)
        if inbox.exhausted:
            del self.flights[flight.ask.number]

    def _check_answer(self, flight, copy, completion):
        ask, task = flight.ask, flight.inbox.call.sequences[copy].task
        expected = self.questions[ask.number].results[copy]
        assert completion.error is None, f"Request {ask.number} failed: {completion.error}"
        assert "".join(delta.text for delta in flight.streamed[copy]) == completion.text
        assert [token for delta in flight.streamed[copy] for token in delta.token_ids] == completion.token_ids
        if completion.finish_reason == "cancelled":
            found = {"token_ids": completion.token_ids}
            expected = {"token_ids": expected.get("token_ids", [])[: len(completion.token_ids)]}
            self.seen["cancellation"] += 1
        else:
            found = answers.essence(ask.task, task.result(completion) if task else completion)
            self.seen[ask.task] += 1
        answers.check_equal(ask, found, expected, self.case.is_exact)
