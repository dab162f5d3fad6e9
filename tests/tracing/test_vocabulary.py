import asyncio

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lorakit.text.stream import TextStream
from lorakit.tracing.vocabulary import Vocabulary

SCORED = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}


def sentencepiece_tokenizer():
    """Drops the space before the first token, and falls back to bytes."""
    names = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(("make", "lead"), [(tiny.make_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_tokens_that_split_a_character_are_spelled_whole(make, lead):
    tokenizer, text = make(), "a ab 日🙂 a"
    tokens, vocabulary = tokenizer.encode(text), Vocabulary(tokenizer)
    assert vocabulary.decode(tokens) == lead + text
    stream = TextStream(tokenizer.decode, (), [])
    for token in tokens:
        stream.push(token)
    stream.flush()
    texts = stream.shares(len(tokens))
    assert ("".join(texts), texts[0]) == (text, "a")
    assert texts[texts.index("日") - 2 :][:7] == ["", "", "日", "", "", "", "🙂"]


def test_scored_answers_know_the_text_of_each_token(engine):
    answers = [*engine.generate(["Hello", "There"], **SCORED), asyncio.run(engine.achat("Hello", **SCORED))]
    answers.append(list(engine.generate("Hello", stream=True, **SCORED))[-1].completion)
    for answer in answers:
        assert "".join(answer.token_texts) == answer.text
        for token, text in zip(answer.token_ids, answer.token_texts, strict=True):
            alone = engine.tokenizer.decode([token], skip_special_tokens=True)
            assert not alone.isascii() or text.endswith(alone)


def test_end_tokens_and_stop_strings_have_no_text(engine):
    (dog,) = engine.tokenizer.encode(" dog")
    stopped = engine.generate("Hello", logit_bias={dog: 100}, stop="g d", logprobs=True)
    assert (stopped.text, stopped.token_texts) == (" do", [" do", ""])
    assert engine.generate("Hello", logit_bias={tiny.END: 100}, logprobs=True).token_texts == [""]
