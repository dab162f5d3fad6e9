"""From a request's schema and tools to its grammar, and to the stream that reads its text. Runs before any step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lorakit.base.errors import RequestError
from lorakit.base.settings import Sampling
from lorakit.text.decoding import answer_decoder, decode, drops_first_space, named_by_choices
from lorakit.text.grammars.grammar import Grammar, GrammarCompilers
from lorakit.text.grammars.lark import Layers
from lorakit.text.grammars.patterns import choice_rules, regex_rules
from lorakit.text.grammars.translation import ANY_OBJECT, RequestSchema, translate
from lorakit.text.parsers.detection import detect_syntax
from lorakit.text.parsers.syntax import CallSyntax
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
    lead: bytes = b""  # what the grammar takes decoding to leave out at the start

    def new_grammar(self) -> Grammar | None:
        return self.grammar.copy() if self.grammar else None


def shape_answer(
    compilers: GrammarCompilers,
    chat_tokenizer: ChatTokenizer,
    sampling: Sampling,
    tool_set: ToolSet | None,
    continued: list[int],
) -> AnswerShape:
    """`continued` is the prompt if the answer goes on with its text, and is empty if it starts a new turn."""
    tokenizer = chat_tokenizer.tokenizer
    decode_text = answer_decoder(chat_tokenizer, sampling)
    decode_special = partial(decode, tokenizer, skip_special=False)
    context = continued[-_CONTEXT_TOKENS:]
    plain_text = partial(TextStream, decode_text, sampling.stop, context, decode_special)
    if not sampling.constraints and tool_set is None:
        return AnswerShape(None, plain_text)
    if sampling.ignore_eos or not sampling.end_tokens(chat_tokenizer.end_tokens):
        cause = "ignore_eos is set" if sampling.ignore_eos else "the model has none"
        setting = [*sampling.constraints, "tools"][0]
        raise RequestError(f"With {setting} an answer must finish with an end token, but {cause}.")

    if sampling.choice is not None or sampling.regex is not None:
        if tool_set and tool_set.choice != "none":
            (setting,) = sampling.constraints
            raise RequestError(f"{setting} leaves no room for a call. Set tool_choice to 'none', or use json_schema.")
        drops_space = drops_first_space(tokenizer, context)
        grammar = _grammar_of_text(compilers, chat_tokenizer, sampling, drops_space)
        return AnswerShape(grammar, plain_text, lead=b" " if drops_space else b"")

    if tool_set is None or tool_set.choice == "none":
        grammar = _grammar_without_calls(compilers, chat_tokenizer, sampling, tool_set)
        return AnswerShape(grammar, plain_text)

    syntax = detect_syntax(chat_tokenizer, tool_set)
    decode_markup = answer_decoder(chat_tokenizer, sampling, syntax.markup_tokens)

    def text_with_calls() -> TextStream:
        parser = syntax.new_parser(tool_set, text_is_json=sampling.json_schema is not None)
        return TextStream(
            decode_markup, sampling.stop, context, decode_special, parser, has_short_ids=syntax.has_short_ids
        )

    grammar = _grammar_with_calls(compilers, chat_tokenizer, sampling, tool_set, syntax)
    return AnswerShape(grammar, text_with_calls)


def _grammar_of_text(
    compilers: GrammarCompilers, chat_tokenizer: ChatTokenizer, sampling: Sampling, drops_space: bool
) -> Grammar:
    """For `choice` or `regex`. They leave a model no way to stray, so there are no tight rules."""
    if sampling.regex is not None:
        rules = regex_rules(compilers.sandbox, sampling.regex, drops_space)
    else:
        rules = choice_rules(sampling.choice or (), named_by_choices(chat_tokenizer, sampling), drops_space)
    (setting,) = sampling.constraints
    compiler = compilers.of(chat_tokenizer.tokenizer)
    return compiler.compile(setting, Layers([rules], tight=[]), sampling.end_tokens(chat_tokenizer.end_tokens))


def _grammar_without_calls(
    compilers: GrammarCompilers, chat_tokenizer: ChatTokenizer, sampling: Sampling, tool_set: ToolSet | None
) -> Grammar:
    end_tokens = sampling.end_tokens(chat_tokenizer.end_tokens)
    if sampling.json_schema is not None:
        rules = translate(compilers.sandbox, "json_schema", [_answer_schema(sampling.json_schema)])
        layers = rules.starting_with(f"lead {rules.names[0]} trail")
        return compilers.of(chat_tokenizer.tokenizer).compile("json_schema", layers, end_tokens)
    assert tool_set is not None
    syntax = detect_syntax(chat_tokenizer, tool_set)
    compiler = compilers.of(chat_tokenizer.tokenizer, syntax.markup_tokens)
    text_grammar = syntax.text_grammar(tool_set, compiler.control_tokens)
    return compiler.compile("tools", Layers([text_grammar], tight=[]), end_tokens)


def _grammar_with_calls(
    compilers: GrammarCompilers,
    chat_tokenizer: ChatTokenizer,
    sampling: Sampling,
    tool_set: ToolSet,
    syntax: CallSyntax,
) -> Grammar:
    setting = "tools"
    schemas = [_arguments_schema(tool, tool_set, syntax) for tool in tool_set.tools]
    if sampling.json_schema is not None:
        if syntax.is_bare_json and tool_set.choice == "auto":
            raise RequestError(
                "This model writes a call as bare JSON, which cannot be told from an answer to json_schema. "
                "Set tool_choice to 'none' or 'required', or leave out json_schema."
            )
        setting = "json_schema with tools"
        schemas.append(_answer_schema(sampling.json_schema))
    rules = translate(compilers.sandbox, setting, schemas)

    compiler = compilers.of(chat_tokenizer.tokenizer, syntax.markup_tokens)
    arguments = dict(zip(tool_set.names, rules.names, strict=False))
    call_rules = syntax.call_rules(tool_set, arguments, compiler.control_tokens)
    if tool_set.choice == "required":
        start = call_rules.calls
    elif sampling.json_schema is None:
        start = call_rules.text_or_calls
    else:
        start = f"{call_rules.calls} | lead {rules.names[-1]} trail"
    layers = rules.starting_with(f"{start}\n{call_rules.definitions}")
    return compiler.compile(setting, layers, sampling.end_tokens(chat_tokenizer.end_tokens))


def _answer_schema(text: str) -> RequestSchema:
    return RequestSchema(text, strict=True, label="json_schema")


def _arguments_schema(tool: Tool, tool_set: ToolSet, syntax: CallSyntax) -> RequestSchema:
    """A call that the model chose to make is left as it is, unless the tool is strict. A forced one needs help."""
    is_guided = tool.strict or tool_set.choice == "required"
    return RequestSchema(
        tool.schema if is_guided else ANY_OBJECT,
        strict=tool.strict,
        label=f"The schema of the tool {tool.name!r}",
        advice=' With "strict": false, it is accepted as it is.',
        notation=syntax.notation,
    )
