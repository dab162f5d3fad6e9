"""Tokenises an example as TRL's trainers do, and marks the tokens that count towards its loss."""

import re
import secrets
import threading
from dataclasses import dataclass, replace

from lorakit.base.dataset_fields import Fields, is_assistant
from lorakit.engine.intake.intake import Intake
from lorakit.engine.intake.tokenizing import PromptEncoder
from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.data.cells import Messages, Text
from lorakit.evaluation.data.chats import as_messages, is_chat, prompt_messages
from lorakit.evaluation.data.examples import Example
from lorakit.evaluation.options import EvaluationError, EvaluationOptions
from lorakit.text.chat_prompt import render_chat
from lorakit.text.encoding import check_length, tokenize
from lorakit.text.messages import Conversation
from lorakit.text.templates import choose_template
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.tracing.prefix_match import common_prefix_length

# A template may put these around what the assistant writes.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_MARK = secrets.token_hex(16)


class RowTooLongError(EvaluationError):
    """A row that the context cannot hold."""


@dataclass(frozen=True, eq=False)
class Passage:
    """Tokens that are read in one go."""

    tokens: list[int]
    scored: list[int]  # the positions that count, in order
    images: list[object]


@dataclass(frozen=True)
class Reading:
    """An example, in the tokens of one tokenizer and template."""

    # One, unless the template rewrites a turn once another follows it. The last holds the final answer.
    passages: list[Passage]
    rejected: Passage | None
    prompt: Text | None  # from which to write an answer
    settings: Fields


class Reader:
    """Stands for all the candidates that tokenise alike."""

    def __init__(self, intake: Intake, candidate: Candidate, options: EvaluationOptions) -> None:
        self._intake = intake
        self._candidate = candidate
        self._tokenizer = candidate.chat_tokenizer.tokenizer
        self._options = options

    def read(self, example: Example) -> Reading:
        prompt = example.prompt
        settings = {}
        if is_chat(example, self._options, has_template=bool(self._candidate.template)):
            prompt = prompt_messages(example)
            settings = example.settings
        elif example.images or "tools" in example.settings:
            raise EvaluationError("Its images or tools need a chat. Give messages, or set the option chat.")

        rejected = None
        if example.rejected is not None:
            assert prompt is not None
            chosen, rejected = self._pair(prompt, example.answer, example.rejected, settings)
            passages = [chosen]
        else:
            passages = self._passages(example, prompt, settings)
        passages = [self._fitted(passage) for passage in passages]
        if not any(passage.scored for passage in passages):
            limit = self._options.max_length
            raise EvaluationError("It has no token to score" + (f" within max_length={limit}." if limit else "."))
        return Reading(passages, rejected and self._fitted(rejected), prompt or None, settings)

    def _passages(self, example: Example, prompt: Text | None, settings: Fields) -> list[Passage]:
        if example.tokenized:
            tokens, counts = example.tokenized
            scored = [position for position in range(1, len(tokens)) if counts[position]]
            return [Passage(tokens, scored, images=[])]
        if prompt is None:
            return [self._completed("", example.answer, settings)]
        if example.is_conversation and self._options.loss_on == "answers":
            assert isinstance(prompt, list)
            messages = [*prompt, *as_messages(example.answer, "assistant")]
            return self._tagged(messages, settings) or self._turns(messages, settings)
        answer = example.answer
        if example.label is not None and isinstance(prompt, str):
            answer = f" {answer}"  # or the label would run into the text's last word
        return [self._completed(prompt, answer, settings)]

    def _completed(self, prompt: Text, answer: Text, settings: Fields) -> Passage:
        """The answer starts where the tokens part from those of the prompt alone, which can be inside the prompt."""
        if isinstance(prompt, str):
            assert isinstance(answer, str)
            start_tokens = self._text_tokens(prompt, add_special_tokens=True)
            tokens = self._text_tokens(prompt + self._with_end_token(answer), add_special_tokens=True)
            images: list[object] = []
        else:
            start_tokens, _ = self._chat_tokens(prompt, settings | {"add_generation_prompt": True})
            messages = [*prompt, *as_messages(answer, "assistant")]
            tokens, images = self._chat_tokens(messages, settings | {"add_generation_prompt": False})
        start = common_prefix_length(start_tokens, tokens)
        if self._options.loss_on == "all" or not prompt:
            start = 0
        first = max(start, 1)  # nothing predicts a text's first token
        return Passage(tokens, list(range(first, len(tokens))), images)

    def _with_end_token(self, text: str) -> str:
        end = self._tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def _pair(self, prompt: Text, chosen: Text, rejected: Text, settings: Fields) -> tuple[Passage, Passage]:
        """Both are scored from the same position, so that their log-probabilities can be compared."""
        pair = [self._completed(prompt, answer, settings) for answer in (chosen, rejected)]
        start = min(len(passage.tokens) - len(passage.scored) for passage in pair)
        first, second = (replace(passage, scored=list(range(start, len(passage.tokens)))) for passage in pair)
        return first, second

    def _turns(self, messages: Messages, settings: Fields) -> list[Passage]:
        """Each turn of the assistant, as the completion of what comes before it."""
        answers = [is_assistant(message) for message in messages]
        passages: list[Passage] = []
        for start in range(1, len(messages)):
            if not answers[start] or answers[start - 1]:
                continue
            stop = [*answers, False].index(False, start)
            turn = self._completed(messages[:start], messages[start:stop], settings)
            if passages and turn.tokens[: len(passages[-1].tokens)] == passages[-1].tokens:
                turn = replace(turn, scored=sorted({*passages.pop().scored, *turn.scored}))
            passages.append(turn)
        return passages

    def _tagged(self, messages: Messages, settings: Fields) -> list[Passage]:
        """By the template's own generation tags, if it has any. They are made to write a mark."""
        chat_tokenizer = self._candidate.chat_tokenizer
        source = choose_template(chat_tokenizer, settings.get("tools")).source
        marking = _GENERATION_TAG.sub(rf'{{%\1 print "{_MARK}" \2%}}', source)
        if marking == source or self._intake.placer or not self._tokenizer.is_fast:
            return []
        settings = settings | {"add_generation_prompt": False}
        pieces = self._render(replace(chat_tokenizer, template=marking), messages, settings).split(_MARK)
        text = "".join(pieces)
        encoded = tokenize(self._tokenizer, text, add_special_tokens=False, with_offsets=True)
        is_answer = [index % 2 == 1 for index, piece in enumerate(pieces) for _ in piece]
        offsets = encoded["offset_mapping"]
        scored = [position for position, (start, end) in enumerate(offsets) if position and any(is_answer[start:end])]
        return [Passage(encoded["input_ids"], scored, images=[])] if scored else []

    def _chat_tokens(self, messages: Messages, settings: Fields) -> tuple[list[int], list[object]]:
        intake = self._intake
        chat_tokenizer = self._candidate.chat_tokenizer
        if intake.placer is None:
            # As one text, since a trainer takes an end token that is typed in an answer for the token.
            text = self._render(chat_tokenizer, messages, settings)
            return self._text_tokens(text, add_special_tokens=False), []
        item = intake.parse(messages, settings, chat=True)
        encoder = PromptEncoder(intake.limits, intake.placer, threading.Event())
        tokens = encoder.encode(item, chat_tokenizer, self._candidate.vocabulary_size).tokens
        return tokens, item.images

    def _render(self, chat_tokenizer: ChatTokenizer, messages: Messages, settings: Fields) -> str:
        item = self._intake.parse(messages, settings, chat=True)
        assert isinstance(item.prompt, Conversation)
        most_tokens = self._intake.limits.most_tokens
        if self._options.max_length:  # it will be cut, so only what the template adds is limited
            most_tokens += len(ascii(messages))
        return render_chat(chat_tokenizer, item.prompt, item.tool_set, most_tokens).text

    def _text_tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._options.max_length:
            check_length(self._tokenizer, text, self._intake.limits.most_tokens)
        return list(tokenize(self._tokenizer, text, add_special_tokens)["input_ids"])

    def _fitted(self, passage: Passage) -> Passage:
        """Cut to `max_length`, and checked now, so that a bad row does not end a run half way."""
        limit = self._options.max_length or len(passage.tokens)
        tokens = passage.tokens if passage.images else passage.tokens[:limit]
        most_tokens = self._intake.limits.most_tokens
        if len(tokens) > most_tokens:
            raise RowTooLongError(
                f"It has {len(tokens):,} tokens, and the engine takes {most_tokens:,}. "
                "To score only its start, set --max-length (in Python, max_length)."
            )
        size = self._candidate.vocabulary_size
        image_token = self._intake.placer.token if self._intake.placer else None
        for token in tokens:
            if not 0 <= token < size and token != image_token:
                raise EvaluationError(f"Its token {token} is not in the vocabulary of {self._candidate.name}.")
        scored = [position for position in passage.scored if position < limit and tokens[position] < size]
        return Passage(tokens, scored, passage.images)


def make_readers(intake: Intake, candidates: list[Candidate], options: EvaluationOptions) -> dict[str, Reader]:
    """By the candidate's name. Checkpoints of one run share a reader, so a row is tokenised once for all."""
    shared: dict[object, Reader] = {}
    readers = {}
    for candidate in candidates:
        key = (id(candidate.chat_tokenizer.tokenizer), repr(candidate.template), candidate.vocabulary_size)
        readers[candidate.name] = shared.setdefault(key, Reader(intake, candidate, options))
    return readers


def read_for_each(readers: dict[str, Reader], example: Example) -> dict[str, Reading]:
    readings = {reader: reader.read(example) for reader in dict.fromkeys(readers.values())}
    return {name: readings[reader] for name, reader in readers.items()}
