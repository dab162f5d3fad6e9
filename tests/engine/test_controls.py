"""Choices, patterns, and the settings that say when an answer ends and what its text shows."""

import re
from typing import Literal

import pydantic
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TemperatureLogitsWarper, TopKLogitsWarper

from lorakit import LorakitError, Request
from lorakit.text.stops import StopMatcher

LETTER = tiny.make_tokenizer().convert_tokens_to_ids("Z")
CHOICES = ["yes", "yes, but", "no", 'a "b" \\ / c\n', "naïve 日本 🙂", "</s>", ""]
PATTERNS = [r"^\d{3}-\d{,2}\Z", r"(?i)[a-c]{2,4}|x/y\/", r'{"a": \w}', "a\n[^\\d]\\.", re.compile("q.z", re.I | re.S)]
DRAWN = {"temperature": 3.0, "seed": 1, "max_tokens": 48}
YES = tiny.VOCABULARY


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    is_warm: bool | None = None


def test_an_answer_is_one_of_the_choices_or_matches_the_pattern(engine):
    answers = engine.chat("Well?", choice=CHOICES, n=48, **DRAWN)
    assert {answer.text for answer in answers} == set(CHOICES)
    for pattern in PATTERNS:
        for answer in engine.generate("Well?", regex=pattern, n=4, **DRAWN):
            assert answer.finish_reason == "stop"
            assert re.fullmatch(pattern, answer.text)


def test_an_answer_that_fits_anyway_is_unchanged(engine):
    free = engine.chat("Well?", logit_bias={LETTER: 100, tiny.END: 50}, frequency_penalty=30, max_tokens=9)
    assert free.text == "ZZ"
    for constraint in ({"choice": ["Z", "ZZ", "ZZZ"]}, {"regex": "Z+"}):
        held = engine.chat("Well?", logit_bias={LETTER: 100, tiny.END: 50}, frequency_penalty=30, **constraint)
        assert held.token_ids == free.token_ids


def test_a_first_word_may_have_the_space_that_decoding_drops(make_engine, tmp_path):
    pieces = ["<s>", "</s>", "▁", "▁a", "▁yes", "▁no", *"ayesno", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    model = tiny.make_model(tmp_path, vocab_size=len(pieces))
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **named).save_pretrained(model)
    engine = make_engine(model)
    eager = {"logit_bias": {pieces.index("▁yes"): 100}}
    answer = engine.chat("a", choice=["yes", "no"], **eager)
    assert (answer.text, answer.token_ids) == ("yes", [pieces.index("▁yes"), tiny.END])
    assert engine.chat("a", choice=[" yes"], **eager).text == " yes"
    assert engine.generate("a", choice=["yes"], **eager).text == "yes"


def test_a_pydantic_class_is_a_schema(engine):
    for answer in engine.chat("Well?", json_schema=Home, n=3, temperature=1.0, seed=0, max_tokens=400):
        Home.model_validate_json(answer.text)


def test_min_tokens_holds_off_end_tokens_and_stop_strings(engine):
    ending = {"logit_bias": {tiny.END: 100, 40: 90, LETTER: 50}, "stop_token_ids": [40]}
    assert engine.chat("Hi", min_tokens=3, **ending).token_ids == [LETTER] * 3 + [tiny.END]
    stopped = engine.chat("Hi", min_tokens=3, stop="Z", logit_bias={LETTER: 100})
    assert (stopped.text, len(stopped.token_ids)) == ("ZZZ", 4)
    assert engine.chat("Hi", min_tokens=3, regex="Z+", **ending).text == "ZZZ"
    assert engine.chat("Hi", min_tokens=3, regex="Z", **ending).text == "Z"


@settings(max_examples=200)
@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=3), min_size=1), st.integers(0, 4)
)
def test_a_stop_string_counts_only_if_a_later_piece_completes_it(pieces, stops, exempt):
    matcher = StopMatcher(tuple(stops))
    shown = ""
    text = ""
    for index, piece in enumerate(pieces):
        matcher.is_armed = index >= exempt
        shown += matcher.push(piece)
        ends = range(len(text) + 1, len(text) + len(piece) + 1)
        text += piece
        starts = [end - len(stop) for end in ends for stop in stops if text[:end].endswith(stop)]
        if starts and index >= exempt:
            assert (matcher.stopped, shown) == (True, text[: min(starts)])
            return
    assert shown + matcher.flush() == text


def test_a_stop_token_ends_the_answer_and_is_left_out_of_its_text(engine):
    free = engine.chat("Hi", max_tokens=8, ignore_eos=True).token_ids
    kept = free[: free.index(free[4]) + 1]
    answer = engine.chat("Hi", stop_token_ids=[free[4]], ignore_eos=True)
    assert (answer.token_ids, answer.finish_reason) == (kept, "stop")
    assert answer.text == engine.tokenizer.decode(kept[:-1], skip_special_tokens=True)
    assert engine.chat("Hi", stop_token_ids=[0], logit_bias={0: 100}, choice=["Z"]).token_ids == [LETTER, 0]


@pytest.mark.parametrize("guesser", ["ngram", "draft"])
def test_speculation_and_preemption_change_no_controlled_answer(engine, make_engine, draft_model, guesser):
    controls = [
        {"regex": "(the dog ){6}[a-z]{9}"},
        {"choice": ["the lazy dog sleeps", "the lazy fox jumps over the lazy dog"], "adapter": "wide"},
        {"min_tokens": 21, "logit_bias": {tiny.END: 100, LETTER: 4}},
        {"min_tokens": 9, "stop": ["ZZ"], "logit_bias": {LETTER: 100}},
        {"min_tokens": 20, "stop_token_ids": list(range(2, 200)), "adapter": "plain"},
        {"regex": "[a-z ]{30}", "logprobs": True, "logprobs_mode": "processed_logprobs"},
    ]
    requests = [Request(tiny.TEXT, temperature=heat, seed=3, **each) for each in controls for heat in (0.0, 1.0)]
    speculative = draft_model if guesser == "draft" else guesser
    crowded = make_engine(speculative=speculative, speculative_tokens=3, kv_cache_tokens=160)
    for method in ("generate", "chat"):
        answers = getattr(crowded, method)(requests, max_tokens=60)
        expected = getattr(engine, method)(requests, max_tokens=60)
        assert list(map(tiny.essence, answers)) == list(map(tiny.essence, expected))
        assert not any(answer.error for answer in answers)
        assert any(answer.drafted for answer in answers)
    assert crowded.stats()["preemptions"]


def test_n_answers_have_consecutive_seeds(engine):
    alone = [engine.chat("Hi", temperature=1.0, seed=seed, max_tokens=5).token_ids for seed in (7, 8, 9)]
    drawn = {"temperature": 1.0, "seed": 7, "max_tokens": 5}
    assert [answer.token_ids for answer in engine.chat("Hi", n=3, **drawn)] == alone
    assert [answer.token_ids for answer in engine.chat("Hi", n=1, **drawn)] == alone[:1]
    batch = engine.chat([Request("Hi", n=2), Request("Hi")], **drawn)
    assert [answer.token_ids for answer in batch] == [*alone[:2], alone[0]]
    last = {delta.index: delta.completion for delta in engine.chat("Hi", n=3, stream=True, **drawn)}
    assert [last[index].token_ids for index in range(3)] == alone


def test_processed_logprobs_are_those_of_transformers(engine, model):
    drawn = {"temperature": 0.6, "top_k": 7, "seed": 0, "max_tokens": 5, "ignore_eos": True, "top_logprobs": 20}
    answer = engine.generate([5, 6], logprobs_mode="processed_logprobs", prompt_logprobs=True, **drawn)
    raw = engine.generate([5, 6], prompt_logprobs=True, **drawn)
    assert (answer.token_ids, answer.prompt_logprobs) == (raw.token_ids, raw.prompt_logprobs)
    scores = tiny.oracle_logprobs(tiny.oracle(model), [5, 6, *answer.token_ids])[1:-1]
    expected = TopKLogitsWarper(7)(None, TemperatureLogitsWarper(0.6)(None, scores)).log_softmax(1)
    assert answer.logprobs == pytest.approx(expected[range(5), answer.token_ids].tolist(), abs=1e-3)
    assert {len(top) for top in answer.top_logprobs} == {7}
    forced = engine.generate([5, 6], regex="Z", logprobs=True, logprobs_mode="processed_logprobs")
    assert forced.logprobs == [0.0, 0.0]


def test_processed_logprobs_of_a_chat_are_shares_of_what_its_constraint_allows(engine):
    processed = {"top_logprobs": 9, "logprobs_mode": "processed_logprobs"}
    opening = engine.tokenizer.convert_tokens_to_ids("<")  # of a thought
    answer = engine.chat("Hi", choice=["Z", "Y"], logit_bias={opening: -100}, **processed)
    assert answer.text in ("Z", "Y")
    assert {engine.tokenizer.decode(token) for token in answer.top_logprobs[0]} == {"Z", "Y", "<"}
    thinker = engine.chat("Hi", choice=["Z", "Y"], logit_bias={opening: 100}, **processed)
    assert (thinker.text in ("Z", "Y"), thinker.finish_reason) == (True, "stop")


def test_a_special_token_that_an_adapter_added_shows_unless_it_ends_the_answer(engine, model, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|YES|>", "<|NO|>"], special_tokens=True)
    resized = tiny.oracle(model, vocabulary=len(tokenizer))
    with torch.no_grad():
        tiny.make_tuned(resized).save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    engine.load_adapter("labels", tmp_path)

    def text(**settings):
        in_turn = {"logit_bias": {YES: 300, 0: 200, tiny.END: 100}, "presence_penalty": 1000}
        pieces = [delta.text for delta in engine.chat("Spam?", adapter="labels", stream=True, **in_turn, **settings)]
        return "".join(pieces)

    assert text() == "<|YES|>"
    assert text(skip_special_tokens=False) == "<|YES|><s>"
    assert text(skip_special_tokens=True) == ""
    assert text(stop_token_ids=[YES]) == ""
    assert text(stop="<|YES|>") == ""
    assert text(choice=["<|NO|>", "<|YES|>"], skip_special_tokens=True) == "<|YES|>"
    label = engine.chat("Spam?", adapter="labels", choice=["<|NO|>", "Z<|YES|>"], logit_bias={LETTER: 50, YES: 100})
    assert label.token_ids == [LETTER, YES, tiny.END]


def test_base_names_the_base_unless_an_adapter_has_that_name(engine, adapters):
    def scores(adapter):
        return engine.generate([5, 6, 7], adapter=adapter, logprobs=True, max_tokens=2).logprobs

    assert scores("base") == scores({"base": 1}) == scores(None) != scores("wide")
    assert scores({"base": 0.5, "wide": 0.5}) == scores({"wide": 0.5})
    assert [answer.adapter for answer in engine.compare("Hi", ["wide", "base"], max_tokens=1)] == ["wide", None]
    engine.load_adapter("base", adapters["wide"])
    assert scores("base") == scores({"base": 1}) == scores("wide") != scores(None)


def test_mistakes_are_refused_by_name(engine):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    engine.tokenizer.chat_template = "{{ tools }}" + tiny.TEMPLATE
    mistakes = [
        ({"choice": "yes"}, "a list of one or more strings"),
        ({"choice": []}, "a list of one or more strings"),
        ({"choice": [1]}, "A choice must be a string"),
        ({"choice": ["a"] * 10_001}, "at most 10000"),
        ({"choice": ["a"], "regex": "a"}, "choice and regex. Keep one"),
        ({"choice": ["a"], "ignore_eos": True}, "With choice an answer must finish"),
        ({"regex": "a", "tools": tools}, "no room for a call"),
        ({"regex": ""}, "cannot be empty"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "enforced: look-around"),
        ({"regex": "a" * 999 + r"\b"}, "enforced: lookarounds"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": "a\\"}, "ends with a backslash"),
        ({"regex": "(?x)a # b\nc"}, "cannot be verbose"),
        ({"regex": "a" * 10_001}, "may have 10000"),
        ({"json_schema": Dog(kind="dog")}, "a class that derives from"),
        ({"min_tokens": 3, "max_tokens": 2}, "max_tokens is only 2"),
        ({"min_tokens": 5000}, "set min_tokens to"),
        ({"stop_token_ids": [tiny.VOCABULARY]}, "in the model's vocabulary"),
        ({"stop_token_ids": 5}, "a list of token ids"),
        ({"n": 0}, "at least 1"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(LorakitError, match=message):
            engine.chat("Hi", **mistake)
