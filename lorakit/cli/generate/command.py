"""The flags of `lorakit generate`, and the course of a run."""

import json
import sys
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lorakit.base.errors import LorakitError
from lorakit.base.json_rows import decode, read_rows
from lorakit.base.options import EngineOptions
from lorakit.base.settings import DefaultLimit
from lorakit.cli.destinations import OutputFile, TraceFile, printing_to, recording, refuse_same_file
from lorakit.cli.flags import Flags, answer_flags, engine_flags, sampling_flags, sampling_settings, scoring_flags
from lorakit.cli.generate.answer_file import appending, check_output, read_answers, record_of, refuse_if_in_use
from lorakit.cli.opening import adapter_names, engine_arguments
from lorakit.cli.terminal import ThoughtPrinter, note, note_cut, plain_answer
from lorakit.results import Completion, Delta

if TYPE_CHECKING:
    from lorakit.cli.generate.answering import Answerer
    from lorakit.engine.core import EngineCore

_STANDARD_INPUT = Path("/dev/stdin")


@scoring_flags
@answer_flags
@sampling_flags
@engine_flags
def generate(
    prompt: Annotated[str | None, typer.Argument(help="Left out, it is read from standard input.")] = None,
    *,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input",
            metavar="FILE",
            help="JSON Lines or a JSON array: each row has a prompt or messages, and any settings.",
        ),
    ] = None,
    output: OutputFile = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start the output file afresh.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(help="An image for the prompt, or for every line. Can be repeated."),
    ] = None,
    trace: TraceFile = None,
    options: Flags,
    sampling: Flags,
    answers: Flags,
    scoring: Flags,
) -> None:
    """Answer one prompt, or a file of requests. Uses the first --adapter unless a request names another."""
    settings = sampling_settings(sampling | answers | scoring) | _prompt_settings(system, raw, image or [])
    if input_file and prompt is not None:
        raise LorakitError("Give a prompt or --input, not both.")
    inputs = _input_files(prompt, input_file, sampling.get("json_schema"))
    refuse_same_file(inputs | {"--output": output, "--trace": trace})
    if output:
        refuse_if_in_use(output)
        check_output(output, overwrite=overwrite, has_rows=bool(input_file), has_schema="json_schema" in settings)
    work = read_rows(input_file) if input_file else _prompt_text(prompt)
    if work == {}:
        note(f"Warning: {input_file} holds no requests.", style="yellow")
    model, arguments = engine_arguments(options)
    engine_options = EngineOptions.parse(arguments)

    # Only now, so that a mistake does not wait for torch.
    from lorakit.cli.generate.answering import Answerer
    from lorakit.engine.assembly import assemble

    with closing(assemble(model, engine_options)) as core:
        settings["adapter"] = next(iter(adapter_names(options, core.intake.default_adapter)), None)
        if isinstance(work, str):
            _answer_prompt(core, work, settings, raw, output, trace, as_json=any(scoring.values()))
            return
        answerer = Answerer(core, engine_options, work, settings, raw)
        if not _answer_rows(core, answerer, output, trace, overwrite):
            raise typer.Exit(1)


def _prompt_settings(system: str | None, raw: bool, images: list[Path]) -> dict[str, Any]:
    if system is not None and raw:
        raise LorakitError("--system needs the chat template, which --raw leaves out.")
    settings: dict[str, Any] = {} if system is None else {"system": system}
    if images:  # read now, so that a bad one fails before the model loads
        from lorakit.models.vision.decoding import check_file

        settings["images"] = [check_file(f"--image {path.name}", path).data for path in images]
    return settings


def _input_files(prompt: str | None, input_file: Path | None, schema: str | None) -> dict[str, Path | None]:
    files: dict[str, Path | None] = {}
    if input_file and str(input_file) != "-":
        files["--input"] = input_file
    elif prompt in (None, "-"):  # the shell may have connected it to a file
        files["standard input"] = _STANDARD_INPUT
    if schema and not schema.lstrip().startswith("{"):
        files["--json-schema"] = Path(schema)
    return files


def _prompt_text(prompt: str | None) -> str:
    if prompt is not None and prompt != "-":
        return prompt
    if sys.stdin.isatty():
        raise LorakitError("Give a prompt, pipe one in, or name a file of requests with --input.")
    text = decode(sys.stdin.buffer.read(), "Standard input")
    # The line break that `echo` adds is no part of the prompt.
    return text.removesuffix("\n").removesuffix("\r")


def _answer_rows(
    core: "EngineCore", answerer: "Answerer", output: Path | None, trace: Path | None, overwrite: bool
) -> bool:
    if output is None:
        with recording(core, trace):
            return answerer.answer(sys.stdout, answered={})

    kept = {} if overwrite else read_answers(output)
    answerer.check_resumable(output, kept)
    if kept:
        note(f"Resuming {output}, which has answers to {len(kept)} of the lines.")
    with recording(core, trace), appending(output, kept) as file:
        return answerer.answer(file, answered=kept)


def _answer_prompt(
    core: "EngineCore",
    prompt: str,
    settings: dict[str, Any],
    raw: bool,
    output: Path | None,
    trace: Path | None,
    as_json: bool,
) -> None:
    from lorakit.engine.loop.streams import Stream, complete

    # Checked first, so that a refused prompt costs no older file.
    call = core.prepare(prompt, settings, chat=not raw)
    if call.is_batch:
        with recording(core, trace), printing_to(output):
            completions = complete(call)
            assert isinstance(completions, list)
            _print_answers(completions, settings["max_tokens"], as_json)
        return
    with recording(core, trace), printing_to(output), Stream(call) as stream:
        if as_json:
            *_, last = stream
            assert last.completion is not None
            print(json.dumps(record_of(last.completion)))
        else:
            _print_answer(stream, settings["max_tokens"])


def _print_answers(completions: list[Completion], max_tokens: int, as_json: bool) -> None:
    for number, completion in enumerate(completions, 1):
        if completion.error:
            raise LorakitError(f"Answer {number} failed: {completion.error}")
        if as_json:
            print(json.dumps(record_of(completion)))
            continue
        note(f"Answer {number} of {len(completions)}:")
        whole = Delta(
            index=0,
            text=completion.text,
            reasoning=completion.reasoning or "",
            token_ids=completion.token_ids,
            completion=completion,
        )
        _print_answer([whole], max_tokens)


def _print_answer(deltas: Iterable[Delta], max_tokens: int) -> None:
    completion = None
    with plain_answer() as write, closing(ThoughtPrinter()) as thought:
        for delta in deltas:
            thought.write(delta.reasoning)
            if delta.text:
                thought.close()
            write(delta.text)
            completion = delta.completion
    if completion and completion.finish_reason == "length":
        cure = "Pass --max-tokens for more." if isinstance(max_tokens, DefaultLimit) else None
        note_cut(len(completion.token_ids), max_tokens, cure)
