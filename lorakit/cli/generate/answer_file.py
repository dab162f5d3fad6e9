"""The file that --output names. docs/generate.md describes its lines.

Answers are only ever added to it. Where lines must go or change places, a whole new file takes its place, so a crash
at any moment loses no answer.
"""

import fcntl
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from lorakit.base.errors import LorakitError
from lorakit.base.files import has_content, replace_atomically
from lorakit.base.json_rows import decode
from lorakit.cli.destinations import writing
from lorakit.results import Completion

Record: TypeAlias = dict[str, Any]

VERSION = 2
START_AFRESH = "Choose another name, or pass --overwrite to start it afresh."

# What a line has of its Completion. Programs read these, so a name here stays for good.
_ALWAYS = (
    "text",
    "token_ids",
    "finish_reason",
    "adapter",
    "prompt_tokens",
    "cached_tokens",
    "first_token_seconds",
    "total_seconds",
)
_ON_REQUEST = {
    "logprobs": ("logprobs", "token_texts"),
    "top_logprobs": ("top_logprobs",),
    "prompt_logprobs": ("prompt_logprobs", "prompt_token_ids"),
    "prompt_top_logprobs": ("prompt_top_logprobs",),
}
_LINE_START = '{"line": '
_CUT_OFF = re.compile(r'\{"line": \d*(,( ("((id|text|finish_reason)".*|\w*))?)?)?')
_JSON_START = re.compile(r'\[\s*($|[\[{"])|\{\s*($|")')
_BYTES_TO_JUDGE_BY = 4096


@dataclass(frozen=True)
class StoredAnswer:
    text: str  # the line as it stands, with whatever the user has added to it
    digests: dict[str, str]


def record_of(completion: Completion) -> Record:
    names = list(_ALWAYS)
    for asked, given in _ON_REQUEST.items():
        if getattr(completion, asked) is not None:
            names += given
    if completion.reasoning:
        names.append("reasoning")
    if completion.tool_calls:
        names.append("tool_calls")
    return {name: getattr(completion, name) for name in names}


def check_output(path: Path, *, overwrite: bool, has_rows: bool, has_schema: bool) -> None:
    """Refuse a file that this run may neither resume nor replace, as far as that can be told without the model."""
    if not has_content(path):
        return
    kind = _kind_of(path)
    may_be_ours = kind in ("answers", "text") or (kind == "json" and has_schema and not has_rows)
    if not may_be_ours:
        raise LorakitError(path, " exists and is not a file of answers, so it is left alone. Choose another name.")
    if overwrite:
        return
    if not has_rows:
        raise LorakitError(path, f" exists. {START_AFRESH}")
    if kind != "answers":
        raise LorakitError(path, f" exists and is not a file of answers. {START_AFRESH}")
    read_answers(path)


def read_answers(path: Path) -> dict[int, StoredAnswer]:
    """By line of the input. Failed lines, and a last line that was cut off, are left out to be asked again."""
    if not has_content(path):
        return {}
    with writing(path):
        # A power cut can leave zeros where the last lines were to be.
        text = decode(path.read_bytes(), path).rstrip("\0\r\n\t ")
    lines = io.StringIO(text, newline=None).read().split("\n")
    answers: dict[int, StoredAnswer] = {}
    for place, line in enumerate(lines, 1):
        record = _parse_answer(line)
        if record is None:
            if line.strip() and not (place == len(lines) and _is_cut_off(line)):
                raise cannot_resume(path, f"its line {place} is not an answer")
            continue
        _check_version(path, record)
        if record["finish_reason"] == "error":
            continue
        if not isinstance(record.get("digests"), dict):
            raise cannot_resume(path, f'its line {place} has lost its "digests"')
        answer = StoredAnswer(line, record["digests"])
        if answers.setdefault(record["line"], answer) != answer:
            raise cannot_resume(path, f"it has two answers to line {record['line']}")
    return answers


def cannot_resume(path: Path, reason: str) -> LorakitError:
    return LorakitError(path, f" cannot be resumed: {reason}. {START_AFRESH}")


@contextmanager
def appending(path: Path, kept: dict[int, StoredAnswer]) -> Iterator[TextIO]:
    """Opens the file with only the `kept` answers in it. Once all are there, it is put in the order of the input."""
    refuse_if_in_use(path)
    with writing(path):
        _store(path, kept)
        with path.open("a", encoding="utf-8") as file:
            _lock(path, file)
            yield file
            if kept:  # new answers may belong between them
                _put_in_order(path)


def refuse_if_in_use(path: Path) -> None:
    if path.is_file():
        with writing(path), path.open("a") as file:
            _lock(path, file)


def _lock(path: Path, file: TextIO) -> None:
    """Two runs on one file would answer every line twice."""
    if not path.is_file():
        return
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LorakitError("Another `lorakit generate` is writing to ", path, ". Wait for it to end.") from None


def _store(path: Path, answers: dict[int, StoredAnswer]) -> None:
    if has_content(path):
        _replace_lines(path, (answers[number].text for number in sorted(answers)))


def _put_in_order(path: Path) -> None:
    lines = path.read_text("utf-8", "surrogateescape").removesuffix("\n").split("\n")
    _replace_lines(path, sorted(lines, key=lambda line: json.loads(line)["line"]))


def _replace_lines(path: Path, lines: Iterable[str]) -> None:
    data = "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")
    if data != path.read_bytes():
        replace_atomically(path, [data])


def _kind_of(path: Path) -> str:
    """One of "answers", "json", "text" and "binary". The answer to a single prompt can be any text."""
    with writing(path), path.open("rb") as file:
        start = file.read(_BYTES_TO_JUDGE_BY)
        encoding = json.detect_encoding(start)
        if "\0" in start.decode(encoding, "ignore").rstrip("\0") or not start.strip(b"\0"):
            return "binary"
        file.seek(0)
        with io.TextIOWrapper(file, encoding, "replace") as text:
            lines = filter(None, (line.strip("\0\n\t ") for line in text))
            first = next(lines, "")
            is_alone = next(lines, None) is None
    if _has_answer_fields(_parse_object(first)):
        return "answers"
    # A lone "{" also starts any indented JSON.
    if _is_cut_off(first) and (is_alone or first.startswith(_LINE_START)):
        return "answers"
    return "json" if _JSON_START.match(first) else "text"


def _parse_object(line: str) -> Record:
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        if isinstance(value, dict):
            return value
    return {}


def _has_answer_fields(record: Record) -> bool:
    return "finish_reason" in record and ("token_ids" in record or "error" in record)


def _parse_answer(line: str) -> Record | None:
    record = _parse_object(line)
    return record if _has_answer_fields(record) and type(record.get("line")) is int else None


def _is_cut_off(line: str) -> bool:
    starts_alike = _LINE_START.startswith(line) or _CUT_OFF.fullmatch(line)
    return bool(line and starts_alike) and not _parse_object(line)


def _check_version(path: Path, record: Record) -> None:
    version = record.get("version", 1)
    if version == 1:
        raise cannot_resume(path, "an older lorakit wrote it, and its lines do not say what they were made from")
    if version != VERSION:
        raise LorakitError(path, f" has version {version}, and this lorakit resumes {VERSION}. Upgrade lorakit.")
