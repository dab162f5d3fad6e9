"""The program that renders adapters' chat templates: a JSON line in, a JSON line out. It imports nothing of lorakit.

A template sees the names that transformers gives it.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_MEMORY = 2**30


class _GenerationTag(Extension):
    """Marks the answers for a trainer, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _object(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=64)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_object, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)


def _render(template: str, variables: dict[str, Any], seconds: float, characters: int) -> dict[str, str]:
    # Counts processor time, so a busy machine fails nobody. Its signal ends the process, even inside one operation.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        pieces, length = [], 0
        for piece in _compile(template).generate(variables):
            if (length := length + len(piece)) > characters:
                return {"error": f"it wrote more than {characters} characters"}
            pieces.append(piece)
        return {"text": "".join(pieces)}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # a template is a program, and may raise anything
        return {"error": str(error)[:1000] or type(error).__name__}


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS has no such limit, and a container's may be lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    for line in sys.stdin.buffer:
        print(json.dumps(_render(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
