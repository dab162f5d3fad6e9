"""= cold: the same as that request alone on a fresh engine with no cache. Each test shows its event happened."""

import pytest
import tiny

from lorakit import Request

SETTINGS = {"max_tokens": 20, "ignore_eos": True, "logprobs": True}
DOCUMENT = tiny.tokens(100)


@pytest.fixture(params=[("cpu", "float32"), ("cpu", "bfloat16"), ("reference", "float32")], ids="-".join)
def fresh(request, make_engine):
    backend, dtype = request.param
    if backend == "cpu":
        request.getfixturevalue("compiled")
    return lambda **options: make_engine(backend=backend, dtype=dtype, **options)


@pytest.fixture
def assert_cold(fresh):
    def check(completion, options=None, **settings):
        engine = fresh(prefix_caching=False, max_batch_tokens=1024, **options or {})
        cold = engine.generate(completion.prompt_token_ids, adapter=completion.adapter, **SETTINGS | settings)
        assert cold.cached_tokens == 0
        if engine.stats()["backend"] == "cpu":
            assert tiny.essence(completion) == tiny.essence(cold)
        else:
            assert completion.token_ids == cold.token_ids
            assert completion.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
            assert completion.prompt_logprobs == pytest.approx(cold.prompt_logprobs, abs=1e-4)

    return check


@pytest.mark.parametrize("budget", [1, 7, 16, 50])
def test_chunks_and_neighbours_change_nothing(fresh, assert_cold, budget):
    requests = [Request(tiny.tokens(30 + 9 * i, i), adapter=name) for i, name in enumerate(["wide", None, "plain"])]
    settings = {"temperature": 0.9, "seed": 5, "prompt_logprobs": True}
    for completion in fresh(max_batch_tokens=budget).generate(requests, **SETTINGS, **settings):
        assert_cold(completion, **settings)


def test_a_second_question_reuses_the_document_and_the_answer(fresh, assert_cold):
    engine = fresh()
    first = engine.generate([*DOCUMENT, 5], adapter="plain", **SETTINGS)
    second = engine.generate([*DOCUMENT, 6], adapter="plain", **SETTINGS)
    third = engine.generate([*DOCUMENT, 5, *first.token_ids, 7], adapter="plain", **SETTINGS)
    assert [done.cached_tokens for done in (first, second, third)] == [0, 96, 112]
    assert_cold(second)
    assert_cold(third)


def test_a_fully_cached_prompt_still_computes_its_end(fresh, assert_cold):
    engine = fresh()
    _, again = (engine.generate(DOCUMENT[:32], **SETTINGS) for _ in range(2))
    assert again.cached_tokens == 16
    assert_cold(again)


def test_prompt_scores_are_complete_when_the_prompt_is_cached(fresh, assert_cold):
    engine = fresh()
    engine.generate(DOCUMENT, **SETTINGS)
    assert engine.stats()["kv_blocks_cached"] > 0
    assert_cold(engine.generate(DOCUMENT, prompt_logprobs=True, **SETTINGS), prompt_logprobs=True)


@pytest.mark.parametrize("budget", [40, 1024])
def test_prompts_that_arrive_together_share_their_prefix(fresh, assert_cold, budget):
    completions = fresh(max_batch_tokens=budget).generate([[*DOCUMENT, 5 + i] for i in range(4)], **SETTINGS)
    assert [done.cached_tokens for done in completions] == [0, 96, 96, 96]
    assert_cold(completions[-1])


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preemption_changes_nothing(fresh, assert_cold, prefix_caching):
    engine = fresh(kv_cache_tokens=112, prefix_caching=prefix_caching)
    settings = {"max_tokens": 50, "temperature": 1.0, "seed": 1, "frequency_penalty": 0.3, "prompt_logprobs": True}
    requests = [Request(tiny.tokens(20, i), adapter=name) for i, name in enumerate(["plain", "wide", None])]
    completions = engine.generate(requests, **SETTINGS | settings)
    assert engine.stats()["preemptions"] > 0
    for completion in completions:
        assert_cold(completion, **settings)
    tiny.assert_nothing_held(engine)


@pytest.mark.parametrize("change", ["weights", "alpha"])
def test_a_changed_adapter_under_the_same_name_and_path_misses(fresh, assert_cold, model, scratch_adapter, change):
    engine = fresh(adapters={"a": scratch_adapter})
    before = engine.generate(DOCUMENT, adapter="a", **SETTINGS)
    if change == "weights":
        tiny.make_adapter(model, scratch_adapter, seed=9)
    else:
        tiny.edit_json(scratch_adapter / "adapter_config.json", lora_alpha=9)
    engine.load_adapter("a", scratch_adapter)
    after = engine.generate(DOCUMENT, adapter="a", **SETTINGS)
    assert (after.cached_tokens, after.logprobs == before.logprobs) == (0, False)
    assert_cold(after, {"adapters": {"a": scratch_adapter}})


def test_the_key_is_content_and_salt_and_never_a_name(engine, scratch_adapter):
    def cached(**settings):
        return engine.generate(DOCUMENT, max_tokens=1, **settings).cached_tokens

    engine.load_adapter("copy", scratch_adapter)
    assert [cached(adapter="plain"), cached(adapter="copy"), cached(adapter="wide")] == [0, 96, 0]
    assert [cached(cache_salt="plain"), cached(cache_salt="plain"), cached(cache_salt=""), cached()] == [0, 96, 0, 0]
    engine.clear_cache()
    assert (engine.stats()["kv_bytes"], cached()) == (0, 0)


def test_eviction_takes_tails_first_and_never_a_hit(fresh, assert_cold):
    engine = fresh(kv_cache_tokens=128)
    engine.generate(DOCUMENT, max_tokens=1)
    engine.generate(tiny.tokens(60, seed=1), max_tokens=1)
    assert engine.stats()["kv_blocks_evicted"] == 2
    again = engine.generate(DOCUMENT, **SETTINGS)
    assert again.cached_tokens == 64
    assert_cold(again)


def test_clearing_the_cache_spares_a_running_request(fresh, assert_cold):
    engine = fresh()
    stream = engine.generate(DOCUMENT, stream=True, **SETTINGS)
    next(stream)
    engine.clear_cache()
    assert engine.generate(DOCUMENT, max_tokens=1).cached_tokens == 0
    assert_cold(list(stream)[-1].completion)


def test_a_request_holds_blocks_only_for_the_tokens_that_it_has(engine):
    with engine.generate(tiny.tokens(20), max_tokens=1000, stream=True) as stream:
        next(stream)
        assert engine.stats()["kv_blocks_in_use"] == 2


def test_decoding_shares_each_step_with_a_long_prefill(make_engine, before_forward):
    engine, steps = make_engine(max_batch_tokens=32), []
    with engine.generate([5], stream=True, **SETTINGS) as chatting:
        next(chatting)
        before_forward(lambda batch: steps.append(sorted(span.rows for span in batch.spans)))
        engine.generate(DOCUMENT, max_tokens=1)
    assert steps == [[1, 31], [1, 31], [1, 31], [1, 7]]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(make_engine):
    engine = make_engine(max_batch_tokens=16)
    with engine.generate([tiny.tokens(900), [5, 6, 7]], max_tokens=1, stream=True) as stream:
        assert (next(stream).index, engine.stats()["steps"]) == (1, 2)


def test_a_busy_adapter_starves_no_other(make_engine):
    engine = make_engine(kv_cache_tokens=64)
    names = ["plain", "plain", "wide", "plain", "plain", "plain"]
    requests = [Request(tiny.tokens(40, index), adapter=name) for index, name in enumerate(names)]
    assert [delta.index for delta in engine.generate(requests, stream=True, **SETTINGS) if delta.completion] == [
        *range(6)
    ]
