"""Whatever else an engine is doing, each answer equals that request's alone on a cold engine, and PEFT's.

These are a few cases of some families. `make test-differential` runs thousands, of all of them.
"""

from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from differential.cases import draw, seeds_of
from differential.families import FAMILIES
from differential.playing import WARNINGS, check_seed, expected_of

from lorakit.engine.cache import manager
from lorakit.engine.cache.state import StateCache
from lorakit.engine.cache.windows import WindowCache
from lorakit.engine.intake.adapter_selection import AdapterSelection
from lorakit.engine.speculation.draft_model import ModelDrafter

pytestmark = WARNINGS

BY_NAME = {family.name: family for family in FAMILIES}
LEAST_CASES, MOST_CASES = 3, 20
EXPECTED = {
    "llama": expected_of(BY_NAME["llama"]) | {"generate", "score", "classify", "embed"},
    "lfm3": expected_of(BY_NAME["lfm3"]) | {"hit after a preemption"},
    "gpt_oss": {"mixed batch", "freed window", "hit"},
    "granite_h_moe": {"mixed batch", "snapshot read", "rejected draft"},
    "gemma3 with images": {"hit after an image", "freed window", "equal to PEFT"},
    "qwen3_5 with images": {"hit after an image", "snapshot read", "equal to PEFT"},
    "gpt2": {"mixed batch", "equal to PEFT"},
    "bloom": {"mixed batch", "equal to PEFT"},
}


def repeatable_seeds(family, **wanted):
    """Of cases that run alike on any machine, and have the wanted values."""
    cases = (case for case in map(draw, seeds_of(family, 1000)) if not case.is_timed)
    return islice((case.seed for case in cases if wanted.items() <= vars(case).items()), MOST_CASES)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_answer_is_that_of_the_request_alone(bases, name):
    family, seen = BY_NAME[name], Counter()
    for count, seed in enumerate(repeatable_seeds(family), start=1):
        seen += check_seed(seed, bases(family))
        if count >= LEAST_CASES and EXPECTED[name] <= set(seen):
            return
    pytest.fail(f"These never happened: {EXPECTED[name] - set(seen)}")


def test_a_seed_always_gives_the_same_case():
    assert draw(7) == draw(7) != draw(7 + len(FAMILIES))


# Each of these takes a function of lorakit, and gives it with a fault.


def key_without_adapter(block_key):
    return lambda parent, tokens, adapter, images: block_key(parent, tokens, None, images)


def key_without_images(block_key):
    return lambda parent, tokens, adapter, images: block_key(parent, tokens, adapter, b"")


def rejected_guesses_stay_in_the_state(commit):
    def faulty(self, sequence, length):
        written = self._holdings[sequence].written
        if length in written:
            last = max(written)
            written[length], written[last] = written[last], written[length]
        commit(self, sequence, length)

    return faulty


def hit_starts_from_zeros(assign):
    def faulty(self, span):
        slots = assign(self, span)
        return replace(slots, read=None) if span.start == span.sequence.reused_tokens else slots

    return faulty


def hit_gets_other_window_blocks(needs):
    def faulty(*arguments):
        hits, new_blocks = needs(*arguments)
        return [], len(hits) + new_blocks

    return faulty


def draft_adapter_is_ignored(copy):
    return lambda self, request: replace(copy(self, request), lease=None)


def adapter_starts_a_token_late(start_in):
    """The cold engine has this one too."""
    return lambda self, prompt: None if start_in(self, prompt) is None else start_in(self, prompt) + 1


def nothing_is_released(release):
    return lambda self, sequence: None


@pytest.mark.parametrize(
    ("name", "drafter", "owner", "function", "fault", "symptom"),
    [
        ("llama", "off", manager, "block_key", key_without_adapter, "and alone"),
        ("gemma3 with images", "off", manager, "block_key", key_without_images, "and alone"),
        ("lfm3", "noisy", StateCache, "commit", rejected_guesses_stay_in_the_state, "and alone"),
        ("lfm3", "off", StateCache, "assign", hit_starts_from_zeros, "and alone"),
        ("lfm3", "off", WindowCache, "_needs", hit_gets_other_window_blocks, "and alone"),
        ("lfm3", "off", StateCache, "release", nothing_is_released, "what is pinned"),
        ("llama", "itself", ModelDrafter, "_copy", draft_adapter_is_ignored, "guessed itself wrong"),
        ("llama", "off", AdapterSelection, "start_in", adapter_starts_a_token_late, "away from PEFT"),
    ],
)
def test_a_planted_fault_is_caught(bases, monkeypatch, name, drafter, owner, function, fault, symptom):
    base = bases(BY_NAME[name])
    seeds = repeatable_seeds(base.family, drafter=drafter, has_draft_adapters=drafter != "off")
    monkeypatch.setattr(owner, function, fault(getattr(owner, function)))
    with pytest.raises(AssertionError, match=symptom) as caught:
        [check_seed(seed, base) for seed in seeds]
    assert "make test-differential SEED=" in caught.value.__notes__[0]
