"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Callable
from itertools import pairwise

from lorakit.text.calls import CallLog
from lorakit.text.parsers.protocol import BrokenCall, OutputParser, Part
from lorakit.text.pieces import Pieces
from lorakit.text.stops import StopMatcher
from lorakit.text.thoughts.reader import ThoughtReader
from lorakit.text.thoughts.syntax import ThoughtStart

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_SILENT_TOKENS = 4
_MOST_PENDING_TOKENS = 32


class Detokenizer:
    """Gives the text that each token adds, and holds back the bytes of an unfinished character.

    A token's text can depend on the token before it (a leading space), so each is decoded after
    some context, whose own text is then cut off. `context` is the end of the prompt.
    """

    def __init__(self, decode: Decode, context: list[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._given = 0  # how many whole characters of the pending tokens have been given out
        self._start_after([] if decode(context).endswith(_INCOMPLETE) else context)

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new_text = whole[self._given :]
        if not text:  # special tokens have none, and a run of them must not be decoded again and again
            del self._pending[:-_MOST_SILENT_TOKENS]
        elif whole == text:
            self._start_after(self._pending)
        elif len(self._pending) > _MOST_PENDING_TOKENS:
            new_text = text[self._given : -1]
            self._keep_last_character()
        else:
            self._given = max(self._given, len(whole))
        return new_text

    def flush(self) -> str:
        """What is left when no more tokens will come: a character that was never finished."""
        return self._pending_text()[self._given :]

    def _start_after(self, context: list[int]) -> None:
        self._context = context
        self._context_length = len(self._decode(context))
        self._pending = []
        self._given = 0

    def _keep_last_character(self) -> None:
        """In a long run of broken bytes, only that can still become whole. The rest need not be decoded again."""
        recent = self._pending[-_MOST_PENDING_TOKENS // 2 :]
        self._start_after([])
        self._pending = recent
        self._given = len(self._pending_text()[:-1])

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[self._context_length :]


class TextStream:
    """One answer's text. Tokens pass through the detokenizer, the thought reader, the parser and the stop matcher.

    So a call that a thought speaks of is no call, and stop strings count inside neither of them.
    `decode` leaves special tokens out. `decode_special` writes them out, for markers and stop strings.
    """

    def __init__(
        self,
        decode: Decode,
        stops: tuple[str, ...],
        context: list[int],
        decode_special: Decode | None = None,
        parser: OutputParser | None = None,
        has_short_ids: bool = False,
    ) -> None:
        self._decode = decode
        self._decode_special = decode_special
        self._stops = stops
        self._detokenizer = Detokenizer(decode, context)
        self._parser = parser
        self._stop_matcher = StopMatcher(stops)
        self.calls = CallLog(has_short_ids)
        self.thought: ThoughtReader | None = None
        self.thought_tokens = 0
        self._pieces = Pieces()
        self._token_ends = [0]  # the length of the text after each token, with what is held back

    @property
    def stop_string(self) -> str | None:
        """The one that has appeared."""
        return self._stop_matcher.found

    def expect_thought(self, start: ThoughtStart) -> None:
        """Before the first token."""
        self.thought = ThoughtReader(start)

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Add a token, and say whether a stop string has now appeared."""
        self._stop_matcher.is_armed = may_stop
        new_text = self._detokenizer.push(token)
        if self.thought and not self.thought.is_done:
            new_text = new_text or self._special_marker(token)
            self._add_before_answer(self.thought, new_text)
        else:
            self._add(new_text)
        if not new_text:
            self.push_special(token)
        return self._stop_matcher.stopped

    def spell_special(self, token: int) -> str:
        """A special token as the thought reader gets it. Most are left out, but none in a marker."""
        if kept := self._decode([token]):
            return kept
        if self.thought is None or self._decode_special is None:
            return ""
        written = self._decode_special([token])
        return written if self.thought.syntax.is_in_a_marker(written) else ""

    def push_special(self, token: int) -> None:
        """Match a token that adds no text, such as the end token, against the stop strings."""
        if not self._stops or self._decode_special is None or self._decode([token]):
            return
        if written := self._decode_special([token]):
            self._pieces.append(self._stop_matcher.push_special(written))

    def flush(self) -> None:
        """No more tokens will come, so nothing needs holding back."""
        rest = self._detokenizer.flush()
        if self.thought and not self.thought.is_done:
            answer = self.thought.push(rest) + self.thought.flush()
            self._start_answer(self.thought, self._token_ends[-1] + len(rest) - len(answer))
            rest = answer
        self._accept(self._parse(rest))
        if self._parser:
            self._accept(self._parser.flush())
        self._pieces.append(self._stop_matcher.flush())

    def take(self) -> str:
        """The text since this was last asked for."""
        return self._pieces.take()

    def whole(self) -> str:
        return self._pieces.whole()

    def shares(self, tokens: int) -> list[str]:
        """The whole text, shared out among that many tokens. Those of a thought, a stop or the end get none."""
        text = self.whole()
        ends = self._token_ends[:-1]  # the last token that was pushed also gets what was flushed
        ends += [len(text)] * (tokens + 1 - len(ends))
        return [text[start:stop] for start, stop in pairwise(ends)]

    def _special_marker(self, token: int) -> str:
        """The text of a token that decoding left out, if it is part of a marker."""
        if self._decode([token]) or not (marker := self.spell_special(token)):
            return ""
        unfinished = self._detokenizer.flush()  # which belongs before the marker
        self._detokenizer = Detokenizer(self._decode, [])
        return unfinished + marker

    def _add_before_answer(self, thought: ThoughtReader, new_text: str) -> None:
        """Until the answer starts, `_token_ends` counts all text."""
        length = self._token_ends[-1] + len(new_text)
        answer = thought.push(new_text)
        if thought.has_closed and self._stop_matcher.is_armed:
            self._stop_at(thought.syntax.closing)
        if not thought.is_done:
            self._token_ends.append(length)
            return
        self._start_answer(thought, length - len(answer))
        if thought.has_opened and len(new_text) > len(answer):
            self.thought_tokens += 1

        # The answer may start with text that earlier tokens wrote, and that was held as a marker.
        accepted = self._accept(self._parse(answer))
        self._token_ends = [min(end, accepted) for end in self._token_ends]
        self._token_ends.append(accepted)

    def _start_answer(self, thought: ThoughtReader, start: int) -> None:
        """`start` is how much text came before the answer."""
        if thought.has_opened:
            self.thought_tokens = sum(end < start for end in self._token_ends[:-1])
        self._token_ends = [max(end - start, 0) for end in self._token_ends]

    def _stop_at(self, closing: str) -> None:
        """A caller who stops at the closing marker wants only the thought."""
        for stop in self._stops:
            if stop.strip() == closing:
                self._stop_matcher.found = stop

    def _add(self, new_text: str) -> None:
        length = self._accept(self._parse(new_text))
        self._token_ends.append(self._token_ends[-1] + length)

    def _parse(self, text: str) -> list[Part]:
        return self._parser.push(text) if self._parser else [text]

    def _accept(self, parts: list[Part]) -> int:
        """Keep the parts that come before any stop string, and say how many characters of text they hold."""
        length = 0
        for part in parts:
            if self._stop_matcher.stopped:
                break
            if isinstance(part, str):
                self._pieces.append(self._stop_matcher.push(part))
                length += len(part)
                continue
            self._pieces.append(self._stop_matcher.flush())
            self.calls.add(part)
            if isinstance(part, BrokenCall):  # the answer went on past any stop string in it
                self._pieces.append(part.text)
                length += len(part.text)
        return length
