"""From a request's schema and tools to its grammar, and to the reader of its text. Runs before any step."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerBase

from lorakit.engine.items import Item
from lorakit.engine.structure.call_formats import CallFormat, find_format
from lorakit.engine.structure.call_text import CallTextStream
from lorakit.engine.structure.grammar import Grammar, Lexicons
from lorakit.engine.structure.schema import schema_rule
from lorakit.engine.text import TextStream
from lorakit.errors import RequestError
from lorakit.lora.language import Language
from lorakit.models.messages import Conversation
from lorakit.models.tools import Offer, Tool

# Enough of a prompt's end to hold its last whole character.
_CONTEXT_TOKENS = 4


def shape_answer(
    lexicons: Lexicons, language: Language, item: Item, prompt: list[int]
) -> tuple[Grammar | None, TextStream]:
    sampling, offer = item.sampling, item.offer
    context = [] if isinstance(item.prompt, Conversation) else prompt[-_CONTEXT_TOKENS:]
    plain = TextStream(partial(_decode, language.tokenizer), sampling.stop, context)
    if sampling.json_schema is None and offer is None:
        return None, plain
    if sampling.ignore_eos or not language.end_tokens:
        cause = "ignore_eos is set" if sampling.ignore_eos else "the model has none"
        raise RequestError(f"With json_schema or tools an answer must finish with an end token, but {cause}.")
    answer = None if sampling.json_schema is None else _answer_rule(lexicons, sampling.json_schema)
    lexicon = lexicons.of(language.tokenizer)
    if offer is None or (offer.choice == "none" and answer):
        return lexicon.compile("json_schema", f"start: {answer}", language.end_tokens), plain
    if offer.choice == "none":
        rules = find_format(language, offer).text_rules(offer.names, lexicon.control_tokens)
        return lexicon.compile("tools", "start: text" + rules, language.end_tokens), plain
    return _shape_calls(lexicons, language, offer, answer, sampling.stop)


def _shape_calls(
    lexicons: Lexicons, language: Language, offer: Offer, answer: str | None, stops: tuple[str, ...]
) -> tuple[Grammar, TextStream]:
    call_format, lexicon = find_format(language, offer), lexicons.of(language.tokenizer)
    calls = call_format.calls_rules(_arguments_rules(lexicons, offer.callable), lexicon.control_tokens, offer.several)
    rules = _start_rule(call_format, offer, answer) + calls
    text = CallTextStream(
        _decoder_keeping(language.tokenizer, call_format.markup_tokens),
        stops,
        call_format,
        call_format.openings(offer.names) if offer.choice == "auto" else (),
        follows_text=call_format.follows_text and not answer,
    )
    return lexicon.compile("json_schema with tools" if answer else "tools", rules, language.end_tokens), text


def _start_rule(call_format: CallFormat, offer: Offer, answer: str | None) -> str:
    if offer.choice == "required":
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
