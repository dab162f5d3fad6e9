"""`lorakit generate`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, TextIO

import typer

from lorakit.cli.flags import Flags, engine_flags, sampling_flags, sampling_settings, scoring_flags
from lorakit.cli.opening import open_engine
from lorakit.cli.request_file import answer_lines, decode, read_lines, record_of
from lorakit.cli.terminal import print_answer
from lorakit.cli.trace import TraceFile, recording, refuse_same_file
from lorakit.errors import LorakitError, first_line


@scoring_flags
@sampling_flags
@engine_flags
def generate(
    prompt: Annotated[str | None, typer.Argument(help="Left out, it is read from standard input.")] = None,
    *,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", help="JSON Lines: each has a prompt or messages, and any settings."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write here, not to standard output.")] = None,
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
    settings = sampling_settings(sampling | scoring)
    if system is not None:
        if raw:
            raise LorakitError("--system needs the chat template, which --raw leaves out.")
        settings["system"] = system
    if image:
        settings["images"] = _checked_images(image)
    if input_file and prompt is not None:
        raise LorakitError("Give a prompt or --input, not both.")
    lines = read_lines(input_file) if input_file else None
    prompt = _standard_input() if lines is None and prompt in (None, "-") else prompt
    _check_output(output, input_file)
    refuse_same_file({"--input": input_file, "--output": output, "--trace": trace})

    opened = open_engine(options)
    settings["adapter"] = opened.first_adapter
    with opened.engine as engine, recording(engine, trace):
        if lines is not None:
            with _writing(output) as file:
                all_answered = answer_lines(engine, lines, settings, raw, file)
            raise typer.Exit(0 if all_answered else 1)
        stream = (engine.generate if raw else engine.chat)(prompt or "", stream=True, **settings)
        with stream, _writing(output) as file, redirect_stdout(file):
            if any(scoring.values()):
                print(*(json.dumps(record_of(delta.completion)) for delta in stream if delta.completion))
            else:
                print_answer(stream, settings["max_tokens"], [])


def _checked_images(paths: list[Path]) -> list[object]:
    """Their bytes. A bad one fails before the model loads."""
    from lorakit.models.vision.pictures import read_picture

    return [read_picture(f"--image {path.name}", path)[0].source for path in paths]


def _standard_input() -> str:
    if sys.stdin.isatty():
        raise LorakitError("Give a prompt, pipe one in, or name a file of requests with --input.")
    # The line break that `echo` adds is no part of the prompt.
    return decode(sys.stdin.buffer.read()).removesuffix("\n").removesuffix("\r")


def _check_output(output: Path | None, input_file: Path | None) -> None:
    """Fail before the model loads, and without emptying the file."""
    with _writing(output, append=True):
        if output and input_file and input_file.exists() and output.samefile(input_file):
            raise LorakitError("--output is the same file as --input, and would overwrite it.")


@contextmanager
def _writing(output: Path | None, append: bool = False) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    try:
        with output.open("a" if append else "w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise LorakitError(f"Cannot write {output}: {first_line(error)}.") from None
