"""Reads a call whose arguments each stand between tags. The tool's schema gives their types."""

import json
import re

from lorakit.text.grammars.tag_notation import Tags
from lorakit.text.parsers.argument_types import ArgumentTypes, Types, type_of
from lorakit.text.parsers.literals import as_json, escaped, to_arguments
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.tools import ToolSet


def read_tagged_call(scanner: Scanner, tool_set: ToolSet, name: str, tags: Tags) -> Reading[None]:
    """Give out a call whose arguments come next, and read the tag that ends them."""
    types = ArgumentTypes(tool_set.tools[tool_set.names.index(name)].schema)
    write = to_arguments(scanner)
    key = yield from _read_key(scanner, tags)
    with scanner.call(name):
        write("{")
        while key is not None:
            write(f'"{escaped(key)}": ')
            yield from _read_value(scanner, types.of(key), tags.after_value)
            key = yield from _read_key(scanner, tags)
            if key is not None:
                write(", ")
        write("}")


def _read_key(scanner: Scanner, tags: Tags) -> Reading[str | None]:
    """None if the arguments end here."""
    yield from scanner.skip_space()
    if (yield from scanner.take(tags.after_arguments)):
        return None
    yield from scanner.expect(tags.before_key)
    key = yield from scanner.run(re.compile(f"{tags.key}*"))
    yield from scanner.expect(*tags.after_key)
    return key


def _read_value(scanner: Scanner, types: Types, closings: tuple[str, ...]) -> Reading[None]:
    write = to_arguments(scanner)
    if types == {"string"}:
        write('"')
        if not (yield from scanner.until(closings, lambda text: write(escaped(text)))):
            raise MalformedError
        write('"')
        return
    pieces: list[str] = []  # its type is known only at its end
    if not (yield from scanner.until(closings, pieces.append)):
        raise MalformedError
    write(_typed("".join(pieces), types))


def _typed(text: str, types: Types) -> str:
    """As JSON. What fits none of the types is left as the model wrote it, for the caller to judge."""
    if "string" not in types:
        return as_json(text.strip()) or json.dumps(text, ensure_ascii=False)
    value = as_json(text)
    if value is not None and type_of(value) in types - {"string"}:
        return value
    return json.dumps(text, ensure_ascii=False)
