"""From a request's schema and tools to its grammar, and to the reader of its text. Runs before any step."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerBase

from lorakit.engine.structure.call_formats import CallFormat, find_format
from lorakit.engine.structure.call_text import CallTextStream
from lorakit.engine.structure.grammar import Grammar, Lexicons
from lorakit.engine.structure.schema import schema_rule
from lorakit.engine.text import TextStream
from lorakit.errors import RequestError
from lorakit.lora.language import Language
from lorakit.models.tools import Offer, Tool
from lorakit.request import Sampling


def shape_answer(
    lexicons: Lexicons, language: Language, sampling: Sampling, offer: Offer | None, plain: TextStream
) -> tuple[Grammar | None, TextStream]:
    """`plain` reads an answer that can hold no call."""
    if sampling.json_schema is None and offer is None:
        return None, plain
    if sampling.ignore_eos or not language.end_tokens:
        cause = "ignore_eos is set" if sampling.ignore_eos else "the model has none"
        raise RequestError(f"With json_schema or tools an answer must finish with an end token, but {cause}.")
    answer = None if sampling.json_schema is None else _answer_rule(lexicons, sampling.json_schema)
    lexicon = lexicons.of(language.tokenizer)
    if offer is None or (offer.choice == "none" and answer):
        return lexicon.compile("json_schema", f"start: {answer}", language.end_tokens), plain
    call_format, names = find_format(language, offer), [tool.name for tool in offer.callable]
    if offer.choice == "none":
        rules = "start: text" + call_format.text_rules(names, lexicon.control_tokens)
        return lexicon.compile("tools", rules, language.end_tokens), plain
    arguments = _arguments_rules(lexicons, offer.callable)
    rules = _start_rule(call_format, offer, answer) + call_format.calls_rules(
        arguments, lexicon.control_tokens, offer.several
    )
    text = CallTextStream(
        _decoder_keeping(language.tokenizer, call_format.markup_tokens),
        sampling.stop,
        call_format,
        call_format.openings(names) if offer.choice == "auto" else (),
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


def _decoder_keeping(tokenizer: PreTrainedTokenizerBase, markup: tuple[str, ...]) -> Callable[[list[int]], str]:
    added = tokenizer.added_tokens_decoder.items()
    return partial(_decode, tokenizer, {token for token, each in added if each.special and each.content not in markup})


def _decode(tokenizer: PreTrainedTokenizerBase, skipped: set[int], tokens: list[int]) -> str:
    kept = [token for token in tokens if token not in skipped]
    return str(tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False))
