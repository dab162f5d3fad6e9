import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from lorakit.text.stream import TextStream

TOKENIZER = tiny.make_tokenizer()


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def stream(tokens, stops=(), context=(), decode=decode):
    """The pieces, and whether a stop string ended them."""
    text, pieces, stopped = TextStream(decode, tuple(stops), list(context), TOKENIZER.decode), [], False
    for token in tokens:
        stopped = text.push(token)
        pieces.append(text.take())
        if stopped:
            break
    text.flush()
    pieces.append(text.take())
    assert "".join(pieces) == text.whole() == "".join(text.shares(len(pieces) - 1))
    assert text.shares(len(pieces))[len(pieces) - 1 :] == [""]  # an end token
    return pieces, stopped


@given(st.lists(st.integers(0, len(TOKENIZER) - 1), max_size=30))
def test_pieces_join_to_the_plain_decoding_even_of_broken_bytes(tokens):
    assert "".join(stream(tokens)[0]) == decode(tokens)


def test_a_long_run_of_broken_bytes_is_not_decoded_again_and_again():
    lengths = []

    def counting(tokens):
        lengths.append(len(tokens))
        return decode(tokens)

    whole = TOKENIZER.encode("日")
    for run in (*range(28, 52), 500):
        tokens = whole[:1] * run + whole
        assert "".join(stream(tokens, decode=counting)[0]) == decode(tokens)
    assert max(lengths) < 40


def test_no_piece_holds_half_a_character():
    text = "日本語 👩‍🚀 café"
    pieces, _ = stream(TOKENIZER.encode(text))
    assert "".join(pieces) == text
    assert pieces[:3] == ["", "", "日"]


@given(st.text("the 日", max_size=30), st.lists(st.text("the 日", min_size=1, max_size=4), min_size=1, max_size=3))
def test_no_part_of_a_stop_string_leaks_and_held_text_is_flushed(text, stops):
    tokens = TOKENIZER.encode(text)
    prefixes = (decode(tokens[: count + 1]) for count in range(len(tokens)))
    seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), None)
    pieces, stopped = stream(tokens, stops)
    assert stopped == (seen is not None)
    assert "".join(pieces) == (seen[: min(seen.find(stop) for stop in stops if stop in seen)] if stopped else text)


@pytest.mark.parametrize(
    ("written", "stop", "text", "stopped"),
    [
        ("OK<s>junk", "<s>", "OK", True),
        ("OK\n<s>user: Hi", "\n<s>user", "OK", True),
        ("OK\n<s>us", "\n<s>user", "OK\nus", False),
        ("a<s><s>b<s><s><s></s>c", "<s></s>", "ab", True),
        ("OK<s>junk", "<s", "OK", True),
        ("OK<s>junk", "s", "OKjunk", False),
        ("O<s>K!", "OK", "", True),
        ("OK<s>junk", "</s>", "OKjunk", False),
    ],
)
def test_a_stop_string_may_name_special_tokens(written, stop, text, stopped):
    pieces, has_stopped = stream(TOKENIZER.encode(written), [stop])
    assert ("".join(pieces), has_stopped) == (text, stopped)


def test_the_engine_stops_at_a_special_token_and_at_a_string_that_ends_in_the_end_token(engine):
    start = engine.tokenizer.convert_tokens_to_ids("<s>")
    done = engine.generate("Hello", stop="<s>", logit_bias={start: 100}, max_tokens=5)
    assert (done.token_ids, done.text, done.finish_reason) == ([start], "", "stop")
    no_space = {token: -100 for text in " \n\t\r" for token in engine.tokenizer.encode(text)}
    assert engine.generate("Hello", json_schema={"const": 123}, stop="3</s>", logit_bias=no_space).text == "12"


def test_a_sentencepiece_space_survives_after_a_prompt_and_a_special_token():
    core = Tokenizer(models.WordLevel({"▁once": 0, "▁upon": 1, "<s>": 2}, "<s>"))
    core.add_special_tokens(["<s>"])
    core.decoder = decoders.Metaspace()
    assert "".join(stream([1, 2, 0], context=[0], decode=core.decode)[0]) == " upon once"
    assert "".join(stream([1, 0], decode=core.decode)[0]) == "upon once"


def test_a_stream_joins_to_the_plain_reply_and_stops_there_too(engine):
    settings = {"max_tokens": 60, "ignore_eos": True, "temperature": 1.0, "seed": 3, "logprobs": True}
    plain = engine.generate("Hello", **settings)
    deltas = list(engine.generate("Hello", stream=True, **settings))
    assert "".join(delta.text for delta in deltas) == plain.text == decode(plain.token_ids)
    assert [token for delta in deltas for token in delta.token_ids] == plain.token_ids
    assert [score for delta in deltas for score in delta.logprobs] == plain.logprobs

    stop = next(pair for pair in (plain.text[i : i + 2] for i in range(20, 60)) if pair.isascii())
    stopped = engine.generate("Hello", stop=stop, **settings)
    assert (stopped.text, stopped.finish_reason) == (plain.text[: plain.text.index(stop)], "stop")
    assert len(stopped.token_ids) < 60
