"""`text_offset` indexes the text that is returned."""

import shutil

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lorakit.server.protocols.alignment import text_offsets
from lorakit.server.service.tokens import Token


def adding_tokens():
    """It adds a start and an end token, composes accents, and trims the spaces off its offsets."""
    core = tiny.make_tokenizer().backend_tokenizer
    core.normalizer = normalizers.NFC()
    template = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", tiny.END)])
    core.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), template])
    return core


def adding_a_space():
    """As SentencePiece does, it also drops the first space when it decodes."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=tiny.VOCABULARY, special_tokens=["<s>", "</s>"], show_progress=False)
    core.train_from_iterator([tiny.TEXT], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return core


@pytest.fixture
def serve_with(serve, make_engine, model, tmp_path):
    def start(core):
        folder = shutil.copytree(model, tmp_path / "model")
        PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
        return serve(make_engine(folder))

    return start


def shares(choice):
    """The text from each offset to the next."""
    offsets = choice["logprobs"]["text_offset"]
    assert offsets == sorted(offsets)
    assert offsets[-1] <= len(choice["text"])
    return [choice["text"][start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)]


def test_added_tokens_take_no_text_and_a_normalised_prompt_is_indexed_as_sent(serve_with):
    served = serve_with(adding_tokens())
    (dog,) = served.engine.tokenizer.encode(" dog", add_special_tokens=False)
    prompt = "e\N{COMBINING ACUTE ACCENT} the<s> dog"
    reply = served.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=2, n=2, logit_bias={dog: 100}).json()
    for choice in reply["choices"]:
        assert choice["logprobs"]["tokens"][0] == "<s>"
        assert shares(choice) == ["", "", prompt[:2], " the", "<s>", " dog", "", " dog", " dog"]


def test_an_added_space_takes_no_text(serve_with):
    served = serve_with(adding_a_space())
    dog = {served.engine.tokenizer.convert_tokens_to_ids("▁dog"): 100}
    (choice,) = served.complete(prompt="the lazy", echo=True, logprobs=0, max_tokens=1, logit_bias=dog).json()[
        "choices"
    ]
    assert shares(choice) == ["", "the", " lazy", " dog"]
    (choice,) = served.complete(prompt=[0], logprobs=0, max_tokens=3, logit_bias=dog).json()["choices"]
    assert shares(choice) == ["dog", " dog", " dog"]


@pytest.mark.parametrize("seed", range(4))
def test_an_answers_offsets_skip_special_tokens_and_end_with_its_text_streamed_or_not(shared, seed):
    """The random model also writes broken characters."""
    settings = {"model": "plain", "prompt": "Hi", "seed": seed, "logprobs": 0, "max_tokens": 60}
    settings |= {"logit_bias": {"0": 4, "1": 4}, "extra_body": {"ignore_eos": True}}
    create = shared.openai.completions.create
    whole = create(**settings).choices[0]
    assert {"<s>", "</s>"} & set(whole.logprobs.tokens)
    stop = whole.text[len(whole.text) // 2 :][:8]
    for stops in ([], [stop], [stop + "never"]):
        plain = create(**settings, stop=stops).choices[0]
        assert (plain.finish_reason == "stop") == (stops == [stop])
        for token, share in zip(plain.logprobs.tokens, shares(plain.model_dump()), strict=True):
            is_cut = stops == [stop] and token.startswith(share)
            if token in ("<s>", "</s>"):
                assert not share.strip("\N{REPLACEMENT CHARACTER}")
            elif not token.startswith("bytes:") and not is_cut:
                assert share.rstrip("\N{REPLACEMENT CHARACTER}") == token
        chunks = [chunk.choices[0] for chunk in create(**settings, stop=stops, stream=True)]
        assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == plain.logprobs.text_offset


@pytest.mark.parametrize(
    ("pieces", "text", "expected"),
    [
        ([b"a", b"\xe6", b"\x97", b"\xa5", b"b"], "a日b", [0, 1, 1, 1, 2]),
        ([b"\xe6", b"\x97", b"b"], "\ufffdb", [0, 0, 1]),
        ([b"\xe6", b"\x97", b"b"], "\ufffd\ufffdb", [0, 0, 2]),
        (["\ufffd".encode(), b"b"], "\ufffdb", [0, 1]),
        ([b"ab", b"cd", b"ef"], "abc", [0, 2, 3]),
    ],
    ids=["a shared character", "one mark", "a mark for each byte", "a real mark", "cut by a stop string"],
)
def test_offsets_of_parts_of_characters(pieces, text, expected):
    assert list(text_offsets([Token(0, piece, False) for piece in pieces], text)) == expected
