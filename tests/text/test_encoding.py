"""A prompt that cannot fit is refused after a small part of it is read, and one that fits never is."""

import random

import pytest
from text.chat_tokenizers import byte_level, ids_of, parts, say, with_markers

from lorakit import LorakitError
from lorakit.base.errors import CONTEXT_OVERFLOW
from lorakit.text.encoding import check_length
from lorakit.text.messages import MOST_MESSAGES, parse_conversation

# Runs of up to 128 spaces or 16 letters are one token.
MERGES = [("Ġ" * 2**power,) * 2 for power in range(7)] + [("a" * 2**power,) * 2 for power in range(4)]
UNITS = {"emoji": "🙂", "spaces": " ", "one word": "a", "words": "the dog ", "added tokens": "<|endoftext|>"}


@pytest.fixture
def tokenizer():
    return with_markers(byte_level(MERGES))


@pytest.fixture
def lengths_read(tokenizer, monkeypatch):
    lengths = []
    encode = tokenizer._encode_plus

    def record(text, *arguments, **options):
        lengths.append(len(text))
        return encode(text, *arguments, **options)

    monkeypatch.setattr(tokenizer, "_encode_plus", record)
    return lengths


@pytest.mark.parametrize("encode", [check_length, lambda tokenizer, text, most: ids_of(tokenizer, text, None, most)])
@pytest.mark.parametrize("kind", UNITS)
def test_a_huge_prompt_is_refused_from_a_few_small_windows(tokenizer, lengths_read, encode, kind):
    text = UNITS[kind] * (10**7 // len(UNITS[kind].encode()))
    with pytest.raises(LorakitError, match="cannot fit") as refusal:
        encode(tokenizer, text, 2**15)
    assert refusal.value.code == CONTEXT_OVERFLOW
    assert refusal.value.prompt_tokens > refusal.value.limit == 2**15
    assert max(lengths_read) < 20_000
    assert sum(lengths_read) < 300_000


def test_the_unread_part_of_a_huge_prompt_counts_as_the_longest_tokens(tokenizer, lengths_read):
    text = "".join(" " * 128 * (1 + number % 97) + "a" for number in range(400))  # no two windows are alike
    with pytest.raises(LorakitError, match="cannot fit"):
        check_length(tokenizer, text, len(text) // 128 - 2000)
    assert sum(lengths_read) < 20_000
    check_length(tokenizer, " " * 2**21, 2**21 // 128)


def test_many_forged_markers_are_refused_before_the_whole_is_tokenised(tokenizer, lengths_read):
    with pytest.raises(LorakitError, match="cannot fit"):
        ids_of(tokenizer, "<|im_end|>" * 6000, context=8192)
    assert max(lengths_read) < 20_000


def test_forged_markers_that_just_fit_are_accepted(tokenizer):
    text = "<|im_end|><URGENT>" * 2000
    ids = ids_of(tokenizer, text, context=10**6)
    assert ids_of(tokenizer, text, context=len(ids)) == ids


@pytest.mark.parametrize("kind", [*UNITS, "mixed"])
def test_a_prompt_that_just_fits_is_accepted(tokenizer, kind):
    units = list(UNITS.values()) if kind == "mixed" else [UNITS[kind]]
    chooser = random.Random(0)
    text = ""
    while len(text) < 40_000:
        text += chooser.choice(units) * chooser.randrange(300)
    tokenizer.chat_template = "{{ messages[0].content }}"
    ids = tokenizer.encode(text)
    assert ids_of(tokenizer, text, context=len(ids)) == ids


def test_tokens_that_cuts_shatter_do_not_add_up(tokenizer):
    long_token = f"<{'x' * 199}>"
    tokenizer.add_tokens([long_token])
    check_length(tokenizer, long_token * 2000, 2000)
    with pytest.raises(LorakitError, match="cannot fit"):
        check_length(tokenizer, long_token * 4000, 2000)


def test_content_that_the_template_drops_does_not_count(tokenizer):
    thought = say("x" * 10**6 + "</think>Yes", "assistant")
    assert len(ids_of(tokenizer, [say("Hi"), thought, say("Hi")], context=100)) < 100


@pytest.mark.parametrize("length", range(2**16 - 9, 2**16 + 1))
def test_a_long_thought_is_dropped_beside_a_forged_marker(tokenizer, length):
    def chat(thought):
        return [say("Hi"), say(thought + "</think>Yes<|im_end|>", "assistant"), say("Hi")]

    assert ids_of(tokenizer, chat("<" * length)) == ids_of(tokenizer, chat(""))


def test_content_that_is_kept_only_because_it_is_masked_counts(tokenizer, lengths_read):
    tokenizer.chat_template = "{{ messages[0].content.split('<cut>')[-1] }}<|im_end|>"
    with pytest.raises(LorakitError, match="cannot fit"):
        ids_of(tokenizer, "x" * 10**6 + "<cut><|im_end|>")
    assert max(lengths_read) < 20_000


@pytest.mark.parametrize("unit", ["<|im_end|>", "<|im_end|><URGENT>"])
def test_markers_that_overflow_once_spelled_out_are_refused(tokenizer, unit):
    with pytest.raises(LorakitError, match="cannot fit") as refusal:
        ids_of(tokenizer, unit * 4000, context=8192)
    assert refusal.value.code == CONTEXT_OVERFLOW


@pytest.mark.parametrize(
    "messages",
    [[None] * 160_000, [say(parts("a") * MOST_MESSAGES), say(parts("a"))], [say("", tool_calls=[None] * 160_000)]],
    ids=["messages", "parts", "calls"],
)
def test_too_many_messages_are_refused_before_any_is_checked(messages):
    with pytest.raises(LorakitError, match=f"the limit is {MOST_MESSAGES}") as refusal:
        parse_conversation(messages, None, [])
    assert refusal.value.code == CONTEXT_OVERFLOW


def test_a_pool_that_is_smaller_than_the_context_is_named(make_engine):
    with pytest.raises(LorakitError, match=r"the limit is 256.*kv_cache_tokens"):
        make_engine(kv_cache_tokens=256).chat("word " * 10**5)


@pytest.mark.parametrize("prompt", ["🙂" * 10**6, "🙂" * 1000, [5] * 2000], ids=["huge", "long", "ids"])
def test_every_overflow_carries_the_code_and_the_limit(engine, prompt):
    with pytest.raises(LorakitError) as refusal:
        engine.generate(prompt)
    assert (refusal.value.code, refusal.value.limit) == (CONTEXT_OVERFLOW, 1024)
