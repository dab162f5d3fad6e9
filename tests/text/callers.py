"""The way from a chat template to a grammar and a parser, without a model.

To try a folder of templates: PYTHONPATH=tests python -m text.callers [FOLDER]. The default is TRL's.
"""

import json
import re
import sys
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from text.chat_tokenizers import byte_level, say
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lorakit import LorakitError
from lorakit.base.settings import Sampling
from lorakit.text.chat_prompt import render_chat
from lorakit.text.grammars.grammar import GrammarCompilers
from lorakit.text.grammars.shaping import shape_answer
from lorakit.text.messages import parse_conversation
from lorakit.text.parsers.detection import SYNTAXES, detect_syntax
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import parse_tool_set

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
COMPILERS = GrammarCompilers()

_QUESTION = "What of it?"
_CALL_START = re.compile(r'<tool_call>|\[TOOL_CALLS\]|<\|tool_call|(<\|channel\|>commentary)? to=functions|\{"name"')
_TURN_END = re.compile(
    r"<\|(im_end|eot_id|call|end_of_text|role_end|observation)\|>|<\|end\|>(?!<\|start)|</s>|</assistant>|<sep>"
    r"|<turn\|>|<\|tool_response>|<.end.of.sentence.>"
)


def tool(name, properties, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    function = {"name": name, "description": "What it does", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def _typed(name, **keywords):
    return {"type": name, "description": "What it is", **keywords}


# Each value would be misread if its type were guessed, or if a string were taken to end early.
ARGUMENTS = {
    "text": 'It\'s "here" now, {a: [1]} <b>é🙂\n  second line ',
    "code": "007",
    "flag_word": "true",
    "empty": "",
    "count": -3,
    "share": 1.5e-07,
    "flag": True,
    "note": None,
    "words": ["a b", "1"],
    "place": {"name": "Oslo", "open": False, "floors": [1, None], "more": {}},
}
_PROPERTIES = {
    **{key: _typed("string") for key in ("text", "code", "flag_word", "empty")},
    "count": _typed("integer"),
    "share": _typed("number"),
    "flag": _typed("boolean"),
    "note": _typed("string", nullable=True),
    "words": _typed("array", items={"type": "string"}),
    "place": _typed("object", properties={"name": _typed("string")}),
}
TOOLS = [tool("look", _PROPERTIES, required=["text"]), tool("look.up-2", {})]
CALLS = [("look", ARGUMENTS), ("look.up-2", {})]


def _sentence_pieces():
    """As Mistral's and Gemma's: a mark for a space, which may also lead a text, and bytes for the rest."""
    pieces = ["▁", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@cache
def tokenizer_of(special, in_pieces):
    """The markup of every syntax is in tokens of its own, or is spelt out."""
    backend = _sentence_pieces() if in_pieces else byte_level()
    backend.add_special_tokens(["</s>", "<s>", "<|im_start|>", "<|im_end|>"])
    if special:
        backend.add_special_tokens(sorted({token for syntax in SYNTAXES for token in syntax.markup_tokens}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>")


def history(calls):
    made = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [say(f"Result {index}", "tool", tool_call_id=call["id"]) for index, call in enumerate(made)]
    return [say(_QUESTION), say(None, "assistant", tool_calls=made), *results]


class Caller:
    def __init__(self, template, special=True, in_pieces=False, model_width=2048):
        self.tokenizer = tokenizer_of(special, in_pieces)
        self.end = self.tokenizer.eos_token_id
        self.chat_tokenizer = ChatTokenizer(self.tokenizer, template, frozenset([self.end]), model_width=model_width)

    @property
    def syntax(self):
        return detect_syntax(self.chat_tokenizer, parse_tool_set(TOOLS, None, None))

    def prompt(self, messages, tools=TOOLS):
        conversation = parse_conversation(messages, None, [])
        return render_chat(self.chat_tokenizer, conversation, parse_tool_set(tools, None, None))

    def written(self, calls, tools=TOOLS):
        """What the template has the assistant say for these calls."""
        after_question = self.prompt(history(calls), tools).text.rpartition(_QUESTION)[2]
        answer = after_question[_CALL_START.search(after_question).start() :]
        return _TURN_END.split(answer)[0]

    def shape(self, tools=TOOLS, choice=None, parallel=None):
        tool_set = parse_tool_set(tools, choice, parallel)
        return shape_answer(COMPILERS, self.chat_tokenizer, Sampling(), tool_set, [])

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def allows(self, shape, text):
        tokens = [*self.tokens(text), self.end]
        return shape.new_grammar().count_allowed(tokens) == len(tokens)

    def read(self, shape, tokens):
        stream = shape.new_text()
        for token in tokens:
            stream.push(token)
        stream.flush()
        functions = [call["function"] for call in stream.calls.whole("answer")]
        return stream.whole(), [(function["name"], json.loads(function["arguments"])) for function in functions]

    def check_round_trip(self):
        calls = CALLS[:1] if self.syntax.has_one_call_per_message else CALLS
        written = self.written(calls)
        for choice in ("auto", "required"):
            shape = self.shape(choice=choice)
            assert self.allows(shape, written), f"under {choice} the grammar refuses {written!r}"
        assert self.read(shape, self.tokens(written)) == ("", calls), written


def outcome_of(template):
    """The syntax in which its calls come back, or the start of the message that refuses it."""
    caller = Caller(template)
    try:
        caller.prompt([say(_QUESTION)])
        caller.check_round_trip()
    except LorakitError as error:
        return "refused: " + re.split("[,:.]", str(error))[0]
    return caller.syntax.name


def main(folder=TRL_TEMPLATES):
    outcomes = Counter()
    for path in sorted(Path(folder).glob("*.jinja")):
        try:
            outcome = outcome_of(path.read_text())
        except (AssertionError, ValueError) as error:
            outcome = "WRONG"
            print(error)
        print(f"{path.stem:50} {outcome}")
        outcomes[outcome] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    return outcomes["WRONG"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
