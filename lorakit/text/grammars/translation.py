"""From a request's JSON schemas to rules, in the sandbox.

A schema of a few lines can unfold to gigabytes, and llguidance's own limits come too late. Only rules that have been
compiled in the sandbox are safe to compile in the engine's process.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from lorakit.base.errors import RequestError
from lorakit.text.grammars.compiler_checks import grammar_fault
from lorakit.text.grammars.json_rules import JsonRules, write_rules
from lorakit.text.grammars.lark import LENIENT_PRELUDE, Layers
from lorakit.text.grammars.notation import JSON, Notation
from lorakit.text.grammars.reduction import allowed_values
from lorakit.text.grammars.schema import SchemaError, check_schema
from lorakit.text.grammars.values import Value
from lorakit.text.sandbox import Sandbox

ANY_OBJECT = '{"type": "object"}'


@dataclass(frozen=True)
class RequestSchema:
    text: str
    strict: bool  # if not, what cannot be enforced is left out, down to any JSON object
    label: str  # how an error names it
    advice: str = ""  # added to such an error
    notation: Notation = JSON


def translate(sandbox: Sandbox, setting: str, schemas: list[RequestSchema]) -> JsonRules:
    """All in one job, so that they share one limit of time."""
    try:
        reply = sandbox.run(f"{__name__}:translate_here", schemas)
    except RequestError as error:
        loosened = [schema if schema.strict else replace(schema, text=ANY_OBJECT) for schema in schemas]
        if loosened != schemas:
            return translate(sandbox, setting, loosened)
        raise RequestError(f"{setting} cannot be compiled: ", error, ". Use fewer allOf and $ref.") from None
    if "refusal" in reply:
        raise RequestError(reply["refusal"])
    return JsonRules(reply["names"], Layers(*reply["layers"]))


def translate_here(schemas: list[RequestSchema]) -> dict[str, Any]:
    """The sandbox's side of `translate`."""
    roots = []
    for schema in schemas:
        try:
            root = _values_of(schema.text, schema.strict)
            if not schema.notation.is_json:  # another notation cannot spell all that JSON can
                write_rules([(root, schema.notation)])
        except SchemaError as error:
            if schema.strict:
                return {"refusal": f"{schema.label} {error}{schema.advice}"}
            root = _values_of(ANY_OBJECT, strict=True)
        roots.append((root, schema.notation))
    rules = write_rules(roots)
    # The layers differ only in their conditions, so one stands for all.
    if fault := grammar_fault(f"{LENIENT_PRELUDE}start: {' | '.join(rules.names)}\n{rules.layers.lenient[0]}"):
        raise RequestError(fault)
    return asdict(rules)


def _values_of(text: str, strict: bool) -> Value:
    root = json.loads(text)
    check_schema(root, strict)
    return allowed_values(root, strict)
