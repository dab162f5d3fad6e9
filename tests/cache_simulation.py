"""The real scheduler and cache manager, on a stand-in for a model that checks all that it reads."""

import random
from collections import Counter

from lorakit.base.batch import BLOCK_TOKENS, NO_BLOCK
from lorakit.base.hooks import Hooks
from lorakit.base.settings import Sampling
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.sequence import Sequence
from lorakit.lora.memory import AdapterMemory


def make_sequence(tokens):
    return Sequence(
        id="request",
        tokens=list(tokens),
        prompt_length=len(tokens),
        max_tokens=50,
        end_tokens=frozenset(),
        sampling=Sampling(),
        seed=0,
        adapter=None,
        lease=None,
        adapter_start=0,
        vocabulary_size=1000,
        long_rope=False,
        text=None,
        tokenizer=None,
    )


class Simulation:
    """What a position leaves in a block or a slot is a hash of the salt and of all the tokens up to it."""

    def __init__(self, plan, prefix_caching=True, guesses=0, seed=0):
        self.reporter = reporter = Reporter(Hooks())
        self.plan, self.guesses, self.random = plan, guesses, random.Random(seed)
        self.manager = CacheManager(plan, prefix_caching, reporter)
        images = ImageEncoder(None, ImageCache(0), reporter, 1)
        adapters = AdapterMemory(0, reporter.hooks)
        self.scheduler = Scheduler(self.manager, adapters, images, reporter, plan.span_tokens, 256)
        self.full, self.windowed, self.slots, self.hashes = {}, {}, {}, {}
        self.seen, self.most_window_blocks = Counter(), 0

    def submit(self, prompt, max_tokens=1, salt=None, adapter_start=0):
        sequence = make_sequence(prompt)
        sequence.max_tokens, sequence.adapter_start = max_tokens, min(adapter_start, len(prompt) - 1)
        sequence.sampling = Sampling(cache_salt=salt)
        self.hashes[sequence] = [hash(salt or 0)]
        self.scheduler.add(sequence)
        return sequence

    def ask(self, prompt, max_tokens=1):
        sequence = self.submit(prompt, max_tokens)
        self.drain()
        return sequence

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("it never ends")

    def step(self):
        spans = self.scheduler.schedule()
        assert spans or not (self.scheduler.running or self.scheduler.waiting)
        spans = self.manager.assign_state([self._draft(span) for span in spans])
        self._check_writers(spans)
        self.most_window_blocks = max(self.most_window_blocks, self.manager.usage().window_blocks.in_use)
        for span in spans:
            self._compute(span)
        for span in spans:
            self._commit(span)

    def _draft(self, span):
        sequence = span.sequence
        most = min(self.guesses, sequence.max_tokens - sequence.generated - 1, self.plan.span_tokens - 1)
        count = self.random.randint(0, most)
        if count and span.is_decoding and self.manager.reserve(sequence, len(sequence.tokens) + count):
            return span.with_drafts(self.random.choices([0, 0, 0, 1], k=count))
        return span

    def _check_writers(self, spans):
        states = [span.state for span in spans if span.state]
        written = [slot for state in states for _, slot in state.writes]
        assert len(set(written)) == len(written)
        assert all(slot < self.plan.state_slots for slot in written)
        for state in states:
            assert state.read not in set(written) - {slot for _, slot in state.writes}

    def _compute(self, span):
        sequence, start = span.sequence, span.start
        hashes = self.hashes[sequence]  # after each number of tokens
        del hashes[start + 1 :]
        for token in sequence.tokens[len(hashes) - 1 : start] + span.token_ids:
            hashes.append(hash((hashes[-1], token)))
        self._attend(self.full, sequence.blocks, 0, span)
        if self.plan.window:
            assert max(sequence.window_blocks) < self.plan.window_blocks
            self._attend(self.windowed, sequence.window_blocks, max(0, start - self.plan.window + 1), span)
        if self.plan.state_slots:
            assert not start < sequence.adapter_start < span.stop
            assert self.slots[span.state.read] == hashes[start] if start else span.state.read is None
            assert span.state.writes[-1][0] == span.stop - start
            self.slots |= {slot: hashes[start + rows] for rows, slot in span.state.writes}
        self.seen["computed"] += span.stop - start

    def _attend(self, memory, blocks, first, span):
        hashes = self.hashes[span.sequence]
        past = range(first, span.start, BLOCK_TOKENS - 1)  # which is in every block
        for position in (*past, *range(max(first, span.start - 1), span.stop)):
            place = blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
            assert place[0] != NO_BLOCK
            if position >= span.start:
                memory[place] = hashes[position + 1]
            assert memory[place] == hashes[position + 1]

    def _commit(self, span):
        """The model always says 0."""
        sequence = span.sequence
        accepted = (*span.drafts, 1).index(1)
        self.seen.update(accepted=accepted, rejected=len(span.drafts) - accepted)
        if span.stop >= len(sequence.tokens):
            sequence.tokens += [0] * (accepted + 1)
        self.manager.commit(sequence, span.stop - len(span.drafts) + accepted)
        if sequence.generated == sequence.max_tokens:
            self.scheduler.remove(sequence)
