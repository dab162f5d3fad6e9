"""From a request's schema and tools to its grammar, and to the reader of its text. Runs before any step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import RequestError
from lorakit.base.settings import Sampling
from lorakit.text.grammars.grammar import Grammar, Lexicons
from lorakit.text.grammars.schema import schema_rule
from lorakit.text.parsers.call_formats import CallFormat, find_format
from lorakit.text.parsers.call_text import CallTextStream
from lorakit.text.stream import TextStream
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import Tool, ToolSet

# Enough of a prompt's end to hold its last whole character.
_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class AnswerShape:
    """Made once for a prompt. Each of its answers takes a grammar and a text stream of its own."""

    grammar: Grammar | None
    new_text: Callable[[], TextStream]

    def new_grammar(self) -> Grammar | None:
        return self.grammar.copy() if self.grammar else None


def shape_answer(
    lexicons: Lexicons,
    chat_tokenizer: ChatTokenizer,
    sampling: Sampling,
    tool_set: ToolSet | None,
    continued: list[int],
) -> AnswerShape:
    """`continued` is the prompt if the answer goes on with its text, and is empty in a chat."""
    plain = partial(TextStream, partial(_decode, chat_tokenizer.tokenizer), sampling.stop, continued[-_CONTEXT_TOKENS:])
    if sampling.json_schema is None and tool_set is None:
        return AnswerShape(None, plain)
    if sampling.ignore_eos or not chat_tokenizer.end_tokens:
        cause = "ignore_eos is set" if sampling.ignore_eos else "the model has none"
        raise RequestError(f"With json_schema or tools an answer must finish with an end token, but {cause}.")
    answer = None if sampling.json_schema is None else _answer_rule(lexicons, sampling.json_schema)
    lexicon = lexicons.of(chat_tokenizer.tokenizer)
    if tool_set is None or (tool_set.choice == "none" and answer):
        return AnswerShape(lexicon.compile("json_schema", f"start: {answer}", chat_tokenizer.end_tokens), plain)
    if tool_set.choice == "none":
        rules = find_format(chat_tokenizer, tool_set).text_rules(tool_set.names, lexicon.control_tokens)
        return AnswerShape(lexicon.compile("tools", "start: text" + rules, chat_tokenizer.end_tokens), plain)
    return _shape_calls(lexicons, chat_tokenizer, tool_set, answer, sampling.stop)


def _shape_calls(
    lexicons: Lexicons, chat_tokenizer: ChatTokenizer, tool_set: ToolSet, answer: str | None, stops: tuple[str, ...]
) -> AnswerShape:
    call_format, lexicon = find_format(chat_tokenizer, tool_set), lexicons.of(chat_tokenizer.tokenizer)
    calls = call_format.calls_rules(
        _arguments_rules(lexicons, tool_set.callable), lexicon.control_tokens, tool_set.several
    )
    rules = _start_rule(call_format, tool_set, answer) + calls
    text = partial(
        CallTextStream,
        _decoder_keeping(chat_tokenizer.tokenizer, call_format.markup_tokens),
        stops,
        call_format,
        call_format.openings(tool_set.names) if tool_set.choice == "auto" else (),
        follows_text=call_format.follows_text and not answer,
    )
    return AnswerShape(
        lexicon.compile("json_schema with tools" if answer else "tools", rules, chat_tokenizer.end_tokens), text
    )


def _start_rule(call_format: CallFormat, tool_set: ToolSet, answer: str | None) -> str:
    if tool_set.choice == "required":
        return "start: calls"
    if answer is None:
        return "start: text_or_calls"
    if not call_format.follows_text:
        raise RequestError(
            "This model writes a call as bare JSON, which cannot be told from an answer to json_schema. "
            "Set tool_choice to 'none' or 'required', or leave out json_schema."
        )
    return f"start: calls | {answer}"


def _answer_rule(lexicons: Lexicons, schema: str) -> str:
    rule = schema_rule("json_schema", schema)
    if fault := lexicons.try_out("json_schema", [rule])[0]:
        raise RequestError(f"json_schema cannot be enforced: {fault}.")
    return rule


def _arguments_rules(lexicons: Lexicons, tools: list[Tool]) -> dict[str, str]:
    rules = []
    for tool in tools:
        try:
            rules.append(schema_rule(_label(tool), tool.schema))
        except RequestError as error:
            rules.append(_loose_rule(tool, str(error)))
    # In one go, so that all share one limit of time.
    faults = lexicons.try_out("tools", rules)
    return {
        tool.name: _loose_rule(tool, f"{_label(tool)} cannot be enforced: {fault}.") if fault else rule
        for tool, rule, fault in zip(tools, rules, faults, strict=True)
    }


def _loose_rule(tool: Tool, refusal: str) -> str:
    if tool.strict:
        raise RequestError(f'{refusal} With "strict": false, its arguments may be any JSON object.') from None
    return schema_rule(_label(tool), '{"type": "object"}')


def _label(tool: Tool) -> str:
    return f"The schema of the tool {tool.name!r}"


def _decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int], skip_special: bool = True) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))


def _decoder_keeping(tokenizer: PreTrainedTokenizerBase, markup: tuple[str, ...]) -> Callable[[list[int]], str]:
    added = tokenizer.added_tokens_decoder.items()
    skipped = {token for token, each in added if each.special and each.content not in markup}
    return lambda tokens: _decode(tokenizer, [token for token in tokens if token not in skipped], skip_special=False)
