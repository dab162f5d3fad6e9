"""`lorakit generate`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from lorakit.base.errors import LorakitError
from lorakit.base.settings import DefaultLimit
from lorakit.cli.destinations import OutputFile, TraceFile, printing_to, recording, refuse_same_file
from lorakit.cli.flags import Flags, engine_flags, sampling_flags, sampling_settings, scoring_flags
from lorakit.cli.opening import open_engine
from lorakit.cli.request_file import answer_lines, decode, read_lines, record_of
from lorakit.cli.terminal import note_cut, plain_answer
from lorakit.results import Delta


@scoring_flags
@sampling_flags
@engine_flags
def generate(
    prompt: Annotated[str | None, typer.Argument(help="Left out, it is read from standard input.")] = None,
    *,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help="JSON Lines: each has a prompt or messages, and any settings."),
    ] = None,
    output: OutputFile = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the prompt, or for every line. Repeats.")
    ] = None,
    trace: TraceFile = None,
    options: Flags,
    sampling: Flags,
    scoring: Flags,
) -> None:
    """Answer one prompt, or a file of requests. Uses the first --adapter unless a request names another."""
    settings = sampling_settings(sampling | scoring) | _prompt_settings(system, raw, image or [])
    if input_file and prompt is not None:
        raise LorakitError("Give a prompt or --input, not both.")
    refuse_same_file({"--input": input_file, "--output": output, "--trace": trace})
    work = read_lines(input_file) if input_file else _standard_input() if prompt in (None, "-") else str(prompt)

    opened = open_engine(options)
    settings["adapter"] = opened.first_adapter
    with opened.engine as engine:
        if isinstance(work, dict):
            with recording(engine, trace), printing_to(output):
                raise typer.Exit(0 if answer_lines(engine, work, settings, raw) else 1)
        # Made first, so that a refused prompt costs no older file. Nothing runs until it is read.
        stream = (engine.generate if raw else engine.chat)(work, stream=True, **settings)
        with recording(engine, trace), printing_to(output), stream:
            if any(scoring.values()):
                print(*(json.dumps(record_of(delta.completion)) for delta in stream if delta.completion))
            else:
                _print_answer(stream, settings["max_tokens"])


def _prompt_settings(system: str | None, raw: bool, images: list[Path]) -> dict[str, Any]:
    if system is not None and raw:
        raise LorakitError("--system needs the chat template, which --raw leaves out.")
    settings: dict[str, Any] = {} if system is None else {"system": system}
    if images:  # read now, so that a bad one fails before the model loads
        from lorakit.models.vision.decoding import check_file

        settings["images"] = [check_file(f"--image {path.name}", path).data for path in images]
    return settings


def _standard_input() -> str:
    if sys.stdin.isatty():
        raise LorakitError("Give a prompt, pipe one in, or name a file of requests with --input.")
    # The line break that `echo` adds is no part of the prompt.
    return decode(sys.stdin.buffer.read()).removesuffix("\n").removesuffix("\r")


def _print_answer(deltas: Iterable[Delta], max_tokens: int) -> None:
    with plain_answer() as write:
        for delta in deltas:
            write(delta.text)
    if (done := delta.completion) and done.finish_reason == "length":
        cure = "Pass --max-tokens for more." if isinstance(max_tokens, DefaultLimit) else None
        note_cut(len(done.token_ids), max_tokens, cure)
