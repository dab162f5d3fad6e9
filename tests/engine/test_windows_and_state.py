"""Models with sliding windows or recurrent state give the same bits however their requests are run."""

import shutil
from functools import cache

import pytest
import tiny
import tiny_recurrent
import torch

from lorakit import Request

pytestmark = [pytest.mark.usefixtures("compiled"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

WINDOWED = {
    "mistral": {"sliding_window": 24},
    "gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
}
FAMILIES = [*WINDOWED, "lfm2", "lfm3", "qwen3_5", "qwen3_5_moe", "granite_h"]
IN_16_BITS = {"gemma3_text", "lfm3", "qwen3_5_moe"}  # which have other kernels
DOCUMENT = tiny.tokens(150)
INVOCATION = [7, 8, 9]
ANSWER = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
REPEATING = {"logit_bias": {5: 7.0, 6: 7.0}, "temperature": 1.0, "seed": 1}  # so that some guesses are right
REQUESTS = [
    Request(DOCUMENT + tiny.tokens(9, 1), **ANSWER, **REPEATING),
    Request(DOCUMENT + tiny.tokens(20, 2), **ANSWER),
    Request(DOCUMENT + tiny.tokens(9, 1), adapter="plain", **ANSWER, **REPEATING),
    Request(DOCUMENT + tiny.tokens(9, 1), cache_salt="salt", **ANSWER),
    Request(DOCUMENT[:101] + INVOCATION + DOCUMENT[:30], adapter="activated", **ANSWER),
    Request(DOCUMENT[:40], adapter="plain", prompt_logprobs=True, **ANSWER),
    Request(DOCUMENT[:1], **ANSWER),
    Request(DOCUMENT + tiny.tokens(20, 2), **ANSWER),  # a copy, as `n` makes them
]


class Family:
    def __init__(self, folder, name):
        make_model = tiny.make_model if name in WINDOWED else tiny_recurrent.make_model
        config = WINDOWED.get(name, {}) | {"dtype": torch.bfloat16 if name in IN_16_BITS else torch.float32}
        self.model = make_model(folder / "model", name, tie_word_embeddings=False, **config)
        everywhere = {"target_modules": ["q_proj", "v_proj", "in_proj", "in_proj_qkv", "out_proj"]}
        self.adapters = {
            "plain": tiny.make_adapter(self.model, folder / "plain", **everywhere),
            "activated": tiny.make_adapter(
                self.model, folder / "activated", 2, alora_invocation_tokens=INVOCATION, **everywhere
            ),
        }
        self.draft_model = shutil.copytree(self.model, folder / "draft")
        tiny.edit_tensors(
            self.draft_model / "model.safetensors",
            lambda tensors: {key: each + 0.01 * torch.randn_like(each) for key, each in tensors.items()},
        )
        self.cold = None


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return cache(lambda name: Family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=FAMILIES)
def family(request, families):
    return families(request.param)


@pytest.fixture
def run(make_engine, family):
    """Answers all the requests together, checks them against each one alone, and gives the stats."""
    if family.cold is None:
        engine = make_engine(family.model, adapters=family.adapters, prefix_caching=False)
        family.cold = [tiny.essence(engine.generate(request)) for request in REQUESTS]
        assert family.cold[0] != family.cold[2]

    def run(**options):
        engine = make_engine(family.model, adapters=family.adapters, **options)
        with engine.trace() as trace:
            completions = engine.generate(REQUESTS)
        assert [tiny.essence(completion) for completion in completions] == family.cold
        tiny.assert_nothing_held(engine)
        return engine.stats(), completions, trace.events

    return run


def test_batched_chunked_and_cached(run):
    _, completions, events = run(max_batch_tokens=37)
    # Only the base's requests share, and an activated LoRA up to its invocation.
    assert [completion.cached_tokens for completion in completions] == [0, 144, 0, 0, 96, 0, 0, 160]
    prefills = [event for event in events if event.kind == "prefill"]
    assert any(event.start % 16 and event.batch_requests > 2 for event in prefills)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted(run, prefix_caching):
    stats, _, events = run(kv_cache_tokens=352, prefix_caching=prefix_caching)
    assert stats["preemptions"] > 0
    assert any(event.kind == "admit" and event.resumed and event.cached_tokens for event in events) == prefix_caching


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_with_drafts(run, family, drafter):
    speculative = family.draft_model if drafter == "model" else drafter
    _, _, events = run(speculative=speculative, speculative_tokens=4, max_batch_tokens=48)
    drafts = [event for event in events if event.kind == "draft"]
    assert any(event.accepted == 0 for event in drafts)
    assert any(0 < event.accepted < event.proposed for event in drafts)


def test_a_draft_model_that_is_the_model_guesses_everything(make_engine, family):
    """So the draft model's own windows and state are right, which no answer would show."""
    engine = make_engine(family.model, speculative=family.model, speculative_tokens=3, max_batch_tokens=32)
    first = engine.generate(DOCUMENT, **ANSWER)
    engine.generate(DOCUMENT + first.token_ids + [3, 4], **ANSWER)
    totals = engine.stats()["drafts"][None]
    assert totals["accepted"] == totals["proposed"] > 50


def test_a_guess_that_overflows_leaves_the_state_as_it_was(make_engine, families, tmp_path):
    model = shutil.copytree(families("lfm2").model, tmp_path / "model")
    settings = ANSWER | {"logit_bias": {5: 100}}
    expected = make_engine(model).generate([5, 6], **settings)

    def poison(tensors):
        tensors["model.embed_tokens.weight"][9] = float("nan")
        return tensors

    tiny.edit_tensors(model / "model.safetensors", poison)
    engine, guessed = make_engine(model, speculative="ngram", speculative_tokens=2), []

    def propose(lengths, may_stop_early):
        guessed.extend(lengths)
        return dict.fromkeys(lengths, (5, 9))

    engine._core.driver.stepper.speculator.drafter.propose = propose
    assert tiny.essence(engine.generate([5, 6], **settings)) == tiny.essence(expected)
    assert guessed
    tiny.assert_nothing_held(engine)


def test_a_long_prompt_holds_only_its_window(make_engine, families):
    engine = make_engine(families("gemma3_text").model, max_batch_tokens=32)
    with engine.trace() as trace:
        engine.generate(tiny.tokens(800), max_tokens=2)
    steps = [event for event in trace.events if event.kind in ("prefill", "decode")]
    assert max(event.window_blocks_in_use for event in steps) == 5
    assert (steps[-1].window_blocks_in_use, steps[-1].kv_blocks_in_use) == (3, 51)
    assert engine.stats()["window_blocks"] * 16 == engine.stats()["kv_cache_tokens"] / 4


def test_state_shows_in_stats_and_traces_and_limits_how_many_run(make_engine, families):
    engine = make_engine(families("lfm2").model, kv_cache_tokens=512)
    with engine.trace() as trace:
        engine.generate([tiny.tokens(3, seed) for seed in range(20)], max_tokens=2, ignore_eos=True)
        engine.generate(DOCUMENT, max_tokens=1)
    assert max(event.state_slots_in_use for event in trace.events if event.kind == "decode") == 12
    stats = engine.stats()
    assert (stats["state_slots"], stats["state_slots_in_use"], stats["state_slots_cached"]) == (16, 0, 5)
    assert stats["state_bytes"] == 5 * (2 * 2 * 72 * 4)  # two layers, which each keep two rows
    engine.clear_cache()
    assert engine.stats()["state_bytes"] == 0


def test_explain_says_when_a_snapshot_was_missing(make_engine, families):
    engine = make_engine(families("lfm2").model, kv_cache_tokens=512)
    with engine.trace() as trace:
        engine.generate(DOCUMENT, max_tokens=1)
        unsaved = engine.generate(DOCUMENT[:100] + [3] * 9, max_tokens=1)
        for seed in range(1, 16):  # each takes a snapshot and only one block
            engine.generate(tiny.tokens(17, seed), max_tokens=1)
        evicted = engine.generate(DOCUMENT, max_tokens=1)
    explanation = trace.explain(unsaved.id)
    assert "first 96 tokens had been computed before, but it lacked a snapshot" in explanation
    assert "32 tokens ran again.\nThat is kept at only some places" in explanation
    assert "had kept that, but it was evicted at step" in trace.explain(evicted.id)


def test_explain_says_when_a_window_was_missing(make_engine, families):
    engine = make_engine(families("gemma3_text").model, kv_cache_tokens=1024, max_batch_tokens=32)
    document = tiny.tokens(1000)
    with engine.trace() as trace:
        engine.generate(document, max_tokens=1)
        second, third = (engine.generate(document[:70] + [token] * 40, max_tokens=1) for token in (3, 4))
    assert (second.cached_tokens, third.cached_tokens) == (0, 64)
    explanation = trace.explain(second.id)
    assert "it lacked the last blocks of the layers with a sliding window" in explanation
    assert "It differs from an earlier prompt" in explanation
