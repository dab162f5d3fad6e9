from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers

from lorakit import LorakitError, Request
from lorakit.backends.sampling import on_host
from lorakit.base.settings import Sampling

FREE = {"max_tokens": 24, "ignore_eos": True}


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 0.7}, []),
        ({"temperature": 2.0, "top_k": 4}, [transformers.TopKLogitsWarper(4)]),
        ({"temperature": 1.0, "top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"temperature": 1.0, "min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 1.5, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
            [transformers.TopKLogitsWarper(6), transformers.TopPLogitsWarper(0.8), transformers.MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_transformers_distribution(settings, warpers):
    generator, logits, draws = np.random.default_rng(0), np.full(700, -np.inf, np.float32), 6000
    logits[[0, 255, 256, 699, *generator.integers(700, size=16)]] = generator.normal(0, 1.5, 20)
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None] / settings["temperature"])
    expected = scores.softmax(-1)[0].numpy()
    counts = Counter(on_host._draw(logits, Sampling.parse(settings), 7, position) for position in range(draws))
    shares = np.array([counts[token] for token in range(700)]) / draws
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws)).all()


@pytest.mark.parametrize("spread", [0.01, 1, 5])
@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.999])
def test_top_p_keeps_what_transformers_keeps_of_a_large_vocabulary(spread, top_p):
    logits = np.random.default_rng(1).normal(0, spread, 5000).astype(np.float32)
    weights = np.exp(logits - logits.max())
    expected = transformers.TopPLogitsWarper(top_p)(None, torch.tensor(weights).double().log()[None])[0].isfinite()
    assert (weights >= on_host._least_weight(weights, Sampling(top_p=top_p))).tolist() == expected.tolist()


def test_a_token_that_is_added_to_the_vocabulary_changes_no_other_draw():
    logits = np.random.default_rng(2).normal(0, 1, 512).astype(np.float32)
    wider, settings = np.append(logits, np.float32(-50)), Sampling(temperature=1.0)
    for position in range(30):
        assert on_host._draw(logits, settings, 7, position) == on_host._draw(wider, settings, 7, position)


def test_the_highest_temperature_still_ranks_tokens(engine):
    greedy = engine.generate("Hello", **FREE).token_ids
    assert engine.generate("Hello", temperature=100, top_k=1, **FREE).token_ids == greedy
    with pytest.raises(LorakitError, match=r"temperature.*100"):
        engine.generate("Hello", temperature=1e8, top_k=1)


def test_a_seed_repeats_and_no_seed_does_not(engine):
    requests = [Request("Hello", seed=seed) for seed in (0, 0, 1, None, None, -1)]
    answers = [tuple(done.token_ids) for done in engine.generate(requests, temperature=1.0, **FREE)]
    assert answers[0] == answers[1]
    assert len(set(answers)) == 5


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_setting_at_its_extreme_is_greedy(engine, settings):
    greedy = engine.generate("Hello", **FREE).token_ids
    assert engine.generate("Hello", **{"temperature": 1.0} | settings, **FREE).token_ids == greedy


def test_the_repetition_penalty_is_transformers(engine, model):
    completion = engine.generate(tiny.TEXT, repetition_penalty=1.8, **FREE)
    ids = torch.tensor([completion.prompt_token_ids])
    expected = tiny.oracle(model).generate(ids, repetition_penalty=1.8, max_new_tokens=24, eos_token_id=None)
    assert completion.token_ids == expected[0, ids.shape[1] :].tolist()
    assert completion.token_ids != engine.generate(tiny.TEXT, **FREE).token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(-3.0, 0.0), (0.0, -0.8), (-4.0, 1.0)])
def test_presence_and_frequency_count_the_answer(engine, model, presence, frequency):
    completion = engine.generate(tiny.TEXT, presence_penalty=presence, frequency_penalty=frequency, **FREE)
    rows = tiny.oracle_logprobs(tiny.oracle(model), completion.prompt_token_ids + completion.token_ids)
    counts = torch.zeros(tiny.VOCABULARY)
    for row, token in zip(rows[completion.prompt_tokens - 1 : -1], completion.token_ids, strict=True):
        assert token == (row - presence * (counts > 0) - frequency * counts).argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_scores_are_raw_whatever_steers_the_choice(engine, model):
    completion = engine.generate(tiny.TEXT, logit_bias={"77": 100}, temperature=0.5, top_logprobs=3, **tiny.SCORED)
    assert completion.token_ids == [77] * 12
    tiny.assert_equals_peft(completion, model)
    best = tiny.oracle_logprobs(tiny.oracle(model), completion.prompt_token_ids)[-1].topk(3)
    assert list(completion.top_logprobs[0]) == best.indices.tolist()
    assert list(completion.top_logprobs[0].values()) == pytest.approx(best.values.tolist(), abs=1e-3)


def test_an_end_token_stops_unless_ignored(engine):
    ended = engine.generate("Hello", logit_bias={tiny.END: 100})
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([tiny.END], "", "stop")
    assert engine.generate("Hello", logit_bias={tiny.END: 100}, **FREE).token_ids == [tiny.END] * 24


def test_the_likeliest_tokens_at_each_position_of_the_prompt(make_engine, model):
    engine, prompt = make_engine(max_batch_tokens=16), tiny.tokens(40)
    done = engine.generate(prompt, max_tokens=0, prompt_logprobs=True, top_logprobs=3)
    values, tokens = tiny.oracle_logprobs(tiny.oracle(model), prompt)[:-1].topk(3)
    first, *rest = done.prompt_top_logprobs
    assert (first, [list(each) for each in rest]) == (None, tokens.tolist())
    assert (torch.tensor([list(each.values()) for each in rest]) - values).abs().max() < 1e-3
    assert engine.generate(prompt, max_tokens=0, prompt_logprobs=True).prompt_top_logprobs is None
    assert engine.generate(prompt, max_tokens=1, top_logprobs=3).prompt_top_logprobs is None


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_extreme_penalty_on_huge_logits_leaves_the_neighbours_alone(engine, model, tmp_path):
    adapter = tiny.make_adapter(model, tmp_path, target_modules=["lm_head"])
    tiny.edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda tensors: {key: each * 1e16 for key, each in tensors.items() if "lora_" in key},
    )
    engine.load_adapter("loud", adapter)
    extreme = Request(tiny.TEXT, adapter="loud", repetition_penalty=1e-9, temperature=1.0, top_p=0.9, seed=0)
    loud, neighbour = engine.generate([extreme, "Hello"], **FREE)
    assert set(loud.token_ids) <= set(loud.prompt_token_ids)
    assert neighbour.token_ids == engine.generate("Hello", **FREE).token_ids


def test_a_callers_autocast_changes_no_bit(make_engine, backend):
    engine = make_engine(backend=backend, prefix_caching=False)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = engine.generate(tiny.TEXT, **tiny.SCORED)
    assert under_autocast.logprobs == engine.generate(tiny.TEXT, **tiny.SCORED).logprobs
