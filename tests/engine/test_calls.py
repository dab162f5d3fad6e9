"""What each call takes, gives and refuses."""

import asyncio

import numpy as np
import pytest
import tiny
import torch

from lorakit import Completion, Engine, LorakitError, Request


def test_one_prompt_gives_one_completion_in_any_spelling(engine):
    ids = engine.tokenizer(tiny.TEXT).input_ids
    expected = engine.generate(tiny.TEXT, max_tokens=5)
    assert (expected.prompt_token_ids, expected.prompt_tokens, len(expected.token_ids)) == (ids, len(ids), 5)
    assert (expected.finish_reason, expected.logprobs, expected.prompt_logprobs) == ("length", None, None)
    assert 0 < expected.first_token_seconds <= expected.total_seconds
    for prompt in (ids, tuple(ids), np.array(ids), list(np.array(ids)), torch.tensor(ids), Request(tiny.TEXT)):
        completion = engine.generate(prompt, max_tokens=5)
        assert isinstance(completion, Completion)
        assert completion.token_ids == expected.token_ids


def test_a_list_runs_as_one_batch_and_its_items_settings_win(engine):
    items = ["one", Request("two", max_tokens=2, adapter=None), [5, 6], Request([7], adapter="wide")]
    completions = engine.generate(items, adapter="plain", max_tokens=4, ignore_eos=True)
    assert [(done.adapter, len(done.token_ids)) for done in completions] == [
        ("plain", 4),
        (None, 2),
        ("plain", 4),
        ("wide", 4),
    ]
    assert len({done.id for done in completions}) == 4
    assert engine.stats()["steps"] == 4


def test_a_table_of_requests_reads_as_pandas_and_torch_write_it(engine):
    items = [Request("one", max_tokens=None), Request("two", max_tokens=3.0)]
    assert [len(done.token_ids) for done in engine.generate(items, max_tokens=5, ignore_eos=True)] == [5, 3]
    assert [done.prompt_token_ids for done in engine.generate(torch.tensor([[5, 6], [7, 8]]), max_tokens=1)] == [
        [5, 6],
        [7, 8],
    ]


def test_an_array_of_texts_is_a_batch(engine):
    completions = engine.generate(np.array(["one", "two"]), max_tokens=1, system=None)
    assert [engine.tokenizer.decode(done.prompt_token_ids) for done in completions] == ["one", "two"]


def test_a_batch_of_nothing_gives_nothing(engine):
    assert engine.generate([]) == list(engine.generate([], stream=True)) == asyncio.run(engine.agenerate([])) == []


def test_the_callers_token_ids_are_left_alone(engine):
    ids = [5, 6]
    engine.generate(ids, max_tokens=2)
    engine.generate([Request(ids)], max_tokens=2)
    assert ids == [5, 6]


def test_a_bad_item_is_named_before_anything_runs(engine):
    with pytest.raises(LorakitError, match=r"Item 2 .*temperature"):
        engine.generate(["one", "two", Request("three", temperature=-1)])
    assert engine.stats()["steps"] == 0
    tiny.assert_nothing_held(engine)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        (Request([]), {}, "empty"),
        ([[]], {}, "Item 0 .*empty"),
        (None, {}, "string or a list of token ids"),
        ([{"role": "user", "content": "Hello"}], {}, "call chat"),
        ([5, tiny.VOCABULARY], {}, "from 0 to 299, not 300"),
        ([5, -1], {}, "vocabulary"),
        ([5, 10**5000], {}, "vocabulary"),
        ([5, 1.5], {}, "whole number"),
        ([5, True], {}, "whole number"),
        ("a\udc80", {}, "lone surrogate"),
        ("a", {"stop": "\ud800"}, "lone surrogate"),
        ("a", {"cache_salt": "\ud800"}, "lone surrogate"),
        ("a", {"stop": [""]}, "cannot be empty"),
        ("a", {"stop": ["x"] * 257}, "at most 256"),
        pytest.param("word " * 10**6, {}, "5000000 characters cannot fit", id="huge"),
        ("a", {"stop": 5}, "stop"),
        ("a", {"max_tokens": 0}, "at least 1"),
        ("a", {"max_tokens": 2.5}, "whole number"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"logit_bias": {tiny.VOCABULARY: 1}}, "logit_bias"),
        ("a", {"logit_bias": {5: float("inf")}}, "logit_bias"),
        ("a", {"logprobs": 5}, "true or false"),
        ("a", {"temprature": 1}, "Did you mean 'temperature'"),
        ("a", {"adaptor": "plain"}, "Did you mean 'adapter'"),
        ("a", {"image": "cat.png"}, "Did you mean 'images'"),
        ("a", {"system": "Be brief"}, "'system' is not supported .*Use chat"),
        ("a", {"adapter": 3}, "adapter must be a"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_request_says_what_is_wrong(engine, prompt, settings, message):
    with pytest.raises(LorakitError, match=message):
        engine.generate(prompt, **settings)


@pytest.mark.parametrize(
    ("option", "message"), [("max_model_len", "context holds 40"), ("kv_cache_tokens", "KV cache holds 40")]
)
def test_the_context_and_the_cache_each_bound_a_request(make_engine, option, message):
    engine = make_engine(**{option: 40})
    with pytest.raises(LorakitError, match=f"30 tokens and max_tokens=11 need 41 tokens, but .*{message}"):
        engine.generate(tiny.tokens(30), max_tokens=11)
    with pytest.raises(LorakitError, match=message):
        engine.generate(tiny.tokens(40))
    for settings in ({}, {"max_tokens": 10}):
        completion = engine.generate(tiny.tokens(30), ignore_eos=True, **settings)
        assert (len(completion.token_ids), completion.finish_reason) == (10, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_cache": True}, "Did you mean 'prefix_caching'"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"adapters": ["a"]}, "dict from names"),
        ({"adapter_dir": "/no/such"}, "not a folder"),
        ({"adapter_dir": "~no_such_user/adapters"}, "not a folder"),
        ({"revision": "main"}, "is a path"),
        ({"max_model_len": 5000}, "context is 1024"),
        ({"kv_cache_tokens": 2**31 - 1}, "GiB are free"),
    ],
)
def test_a_bad_option_is_refused(model, options, message):
    with pytest.raises(LorakitError, match=message):
        Engine(model, **options)


def test_a_prompt_can_be_scored_without_an_answer(engine):
    completion = engine.generate(tiny.tokens(20), max_tokens=0, prompt_logprobs=True)
    assert (completion.token_ids, completion.text, completion.finish_reason) == ([], "", "length")
    assert [score is None for score in completion.prompt_logprobs] == [True] + 19 * [False]


def test_an_adapter_that_overflows_fails_alone(engine, scratch_adapter, backend, make_engine):
    path = scratch_adapter / "adapter_model.safetensors"
    tiny.edit_tensors(path, lambda tensors: {key: tensor * 1e30 for key, tensor in tensors.items()})
    engine = make_engine(backend=backend, kv_cache_tokens=128)
    engine.load_adapter("huge", scratch_adapter)
    expected = engine.generate("Hello", max_tokens=20).token_ids
    good, bad = engine.generate([Request("Hello"), Request(tiny.TEXT, adapter="huge")], max_tokens=20)
    assert (good.token_ids, good.error) == (expected, None)
    assert (bad.finish_reason, "NaN" in bad.error) == ("error", True)
    with pytest.raises(LorakitError, match="NaN"):
        engine.generate(tiny.TEXT, adapter="huge", temperature=1)
    assert engine.generate("Hello", max_tokens=20).token_ids == expected  # in the blocks that held the NaNs


def test_it_runs_under_any_of_torchs_modes(make_engine, backend):
    with torch.inference_mode():
        engine = make_engine(backend=backend)
        inside = engine.generate("Hello", adapter="plain", max_tokens=3).token_ids
        engine.clear_cache()
    assert engine.generate("Hello", adapter="plain", max_tokens=3).token_ids == inside
