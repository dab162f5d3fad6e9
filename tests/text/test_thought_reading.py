"""Thoughts with no model: how text is split, where real templates leave one, and how they get one back."""

from itertools import pairwise
from random import Random

import pytest
from fuzzing import scaled
from text.callers import TRL_TEMPLATES
from text.chat_tokenizers import byte_level, prompt_of, say, tool
from transformers import PreTrainedTokenizerFast

from lorakit import LorakitError
from lorakit.text.stream import TextStream
from lorakit.text.thoughts import reader
from lorakit.text.thoughts.syntax import SYNTAXES, THINK_TAGS, Phase, ThoughtStart

MISTRAL, GEMMA, GPT_OSS = SYNTAXES[1:4]
CALL = {"id": "call00001", "type": "function", "function": {"name": "clock", "arguments": {}}}


def stream_of(pieces, syntax=THINK_TAGS, phase=Phase.BEFORE, stops=()):
    """Each piece is a token. Checks that what is streamed adds up to the whole."""
    stream = TextStream(lambda tokens: "".join(pieces[token] for token in tokens), stops, [])
    stream.expect_thought(ThoughtStart(syntax, phase))
    thought = text = ""
    for token in range(len(pieces)):
        stopped = stream.push(token)
        more = stream.thought.take()
        assert not (more and text)
        thought += more
        text += stream.take()
        if stopped:
            break
    stream.flush()
    assert thought + stream.thought.take() == stream.thought.whole()
    assert text + stream.take() == stream.whole() == "".join(stream.shares(len(pieces)))
    return stream


def split(pieces, *arguments, **named):
    stream = stream_of(pieces, *arguments, **named)
    return stream.thought.whole(), stream.whole()


def cut(text, random):
    edges = sorted({0, len(text), *(random.randint(0, len(text)) for _ in range(random.randint(0, len(text))))})
    return [text[start:stop] for start, stop in pairwise(edges)]


@pytest.mark.parametrize(
    ("syntax", "written", "thought", "text"),
    [
        (THINK_TAGS, "<think>\nA\n\n1 < 2\n</think>\n\nB\n", "A\n\n1 < 2", "B\n"),
        (THINK_TAGS, "\n<think>A</think> B", "A", "B"),
        (THINK_TAGS, "<think>A</think>\n\n    indented", "A", "    indented"),
        (THINK_TAGS, "<think>\n\n</think>\n\nB", "", "B"),
        (THINK_TAGS, "<think>A <think> </</think>B</think><think>C", "A <think> </", "B</think><think>C"),
        (THINK_TAGS, "<think>Cut off \n</thi", "Cut off \n</thi", ""),
        (THINK_TAGS, "Write <think>A</think>", "", "Write <think>A</think>"),
        (THINK_TAGS, " \n<thin", "", " \n<thin"),
        (THINK_TAGS, "<thinker>", "", "<thinker>"),
        (MISTRAL, "[THINK]A[/THINK][1]", "A", "[1]"),
        (GEMMA, "<|channel>thought\nA\n<channel|>B", "A", "B"),
        (GPT_OSS, "<|channel|>final<|message|> B", "", " B"),
        (GPT_OSS, f"{GPT_OSS.opening}A{GPT_OSS.closing}" * 2 + "<|channel|>final<|message|>B", "A\n\nA", "B"),
        (GPT_OSS, f"{GPT_OSS.opening}A{GPT_OSS.closing}<|channel|>commentary", "A", "<|channel|>commentary"),
    ],
)
def test_a_thought_is_set_apart(syntax, written, thought, text):
    assert split([written], syntax) == split(list(written), syntax) == (thought, text)


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.opening)
def test_any_output_is_split_alike_wherever_the_tokens_fall_and_nothing_is_lost(syntax):
    random = Random(1)
    markers = [syntax.opening, syntax.closing, syntax.answer_opening]
    for _ in range(scaled(200)):
        half = random.choice(markers)[: random.randint(1, 6)]
        bits = random.choices([*markers, half, " ", "\n", "\n\n", " " * 11, "Ä", "Ö", "Ü"], k=random.randint(0, 9))
        written = random.choice(["", syntax.opening]) + "".join(bits)
        phase = random.choice([Phase.BEFORE, Phase.INSIDE, Phase.GAP])
        thought, text = split([written], syntax, phase)
        assert split(cut(written, random), syntax, phase) == (thought, text), written
        assert written.endswith(text)
        assert without_markup(thought + text, markers) == without_markup(written, markers)


def without_markup(text, markers):
    for marker in markers:
        text = text.replace(marker, "")
    return "".join(text.split())


@pytest.mark.parametrize("filler", ["word ", " ", "\n", "</thin", "<"])
def test_no_text_is_read_again_and_again(monkeypatch, filler):
    read, lengths = reader.read, []

    def counted(syntax, place, text):
        lengths.append(len(place.held + text))
        return read(syntax, place, text)

    monkeypatch.setattr(reader, "read", counted)
    for start in ("", "<think>", "<think>A</think>"):
        stream_of([start, *[filler] * 500])
    assert max(lengths) < 20


def test_tokens_of_the_thought_have_no_share_of_the_text():
    stream = stream_of(["<think>", "A", "</think", ">\n", "\nB", "C"])
    assert (stream.shares(7), stream.thought_tokens) == (["", "", "", "", "B", "C", ""], 5)
    stream = stream_of(["\n", "<", "b>", "C"])
    assert (stream.shares(4), stream.thought_tokens) == (["\n", "<", "b>", "C"], 0)
    assert stream_of(["<think>", "A", "B"]).thought_tokens == 3


def test_stop_strings_count_after_the_thought_or_at_its_closing():
    pieces = ["<think>A.\n", "B.</think>\n\n", "C.\nD"]
    assert split(pieces, stops=("\n",)) == ("A.\nB.", "C.")
    assert stream_of(pieces, stops=("x", "\n")).stop_string == "\n"
    assert split(pieces, stops=("</think>",)) == ("A.\nB.", "")


def tokenizer_with(template, added=()):
    backend = byte_level()
    backend.add_tokens(list(added))
    path = TRL_TEMPLATES / f"{template}.jinja"
    source = template if "{" in template else path.read_text()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


@pytest.mark.parametrize(
    ("name", "opening", "phase"),
    [
        ("qwen3", "<think>", Phase.BEFORE),
        ("qwen3_thinking_2507", "<think>", Phase.INSIDE),
        ("qwen3_5_think", "<think>", Phase.INSIDE),
        ("qwen3_5_nothink", "<think>", Phase.ANSWER),
        ("deepseek_r1_distill", "<think>", Phase.INSIDE),
        ("olmo3_think", "<think>", Phase.INSIDE),
        ("glm4moe", "<think>", Phase.BEFORE),
        ("phi4_mini_reasoning", "<think>", Phase.BEFORE),
        ("mistral_medium_3_5", "[THINK]", Phase.BEFORE),
        ("gemma4", "<|channel>thought", Phase.BEFORE),
        ("gemma4_v10", "<|channel>thought", Phase.GAP),
        ("gptoss", GPT_OSS.opening, Phase.BEFORE),
    ],
)
def test_a_real_template_shows_where_the_thought_stands(name, opening, phase):
    tokenizer = tokenizer_with(name)
    for question in ("Hello", f"What is {opening}"):
        start = prompt_of(tokenizer, question).thought
        assert (start.syntax.opening, start.phase) == (opening, phase)


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "glm4moe", "lfm2_2_5", "mistral_medium_3_5", "gptoss", "inkling", "muse_glimmer"],
)
def test_what_a_real_template_writes_for_a_thought_is_read_back(name):
    tokenizer = tokenizer_with(name)
    prompt = prompt_of(tokenizer, "Hello")
    answer = say("Hi.", "assistant", reasoning_content="A greeting.", thinking="A greeting.")
    whole = tokenizer.apply_chat_template([say("Hello"), answer], tokenize=False)
    assert whole.startswith(prompt.text)
    written = whole[len(prompt.text) : whole.rindex("Hi.") + 3]
    assert split(list(written), prompt.thought.syntax, prompt.thought.phase) == ("A greeting.", "Hi.")


def test_the_tokenizer_shows_the_syntax_if_the_template_does_not():
    start = prompt_of(tokenizer_with("{{ messages[0].content }}:", ["[THINK]", "[/THINK]"]), "Hello").thought
    assert (start.syntax, start.is_expected) == (MISTRAL, True)


def test_a_template_may_start_the_thought_in_its_own_words():
    tokenizer = tokenizer_with("{{ messages[0].content + '\\n<think>\\nOkay,' }}")
    assert prompt_of(tokenizer, "Hello").thought == ThoughtStart(THINK_TAGS, Phase.INSIDE, is_resumed=True)


def with_result(content="", **fields):
    result = say("Noon", "tool", tool_call_id="call00001", name="clock")
    return [say("Time?"), say(content, "assistant", tool_calls=[CALL], **fields), result]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "gptoss", "lfm2_2_5", "mistral_medium_3_5"])
def test_a_thought_goes_back_under_the_name_that_the_template_reads(name, field):
    tokenizer = tokenizer_with(name)
    tools = [tool(description="The time", parameters={"type": "object", "properties": {}})]
    for content in (None, "One moment."):
        text = prompt_of(tokenizer, with_result(content, **{field: "I need the clock."}), tools).text
        assert text.count("I need the clock.") == 1
        assert (content or "") in text


def test_a_template_that_reads_only_parts_gets_a_part():
    template = (
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}|{% endfor %}"
    )
    messages = [say("A"), say("C", "assistant", reasoning="B"), say("D")]
    assert prompt_of(tokenizer_with(template), messages).text == "A|[THINK]B[/THINK]C|D|"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [({"reasoning": 3}, r"messages\[1\].reasoning"), ({"reasoning": "A", "reasoning_content": "B"}, "they differ")],
)
def test_a_bad_thought_is_refused(fields, complaint):
    with pytest.raises(LorakitError, match=complaint):
        prompt_of(tokenizer_with("qwen3"), with_result(**fields))
