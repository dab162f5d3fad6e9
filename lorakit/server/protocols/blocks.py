"""Cuts an answer into blocks that follow one another: a thought, text, and a block for each call.

The Responses and Messages APIs both reply so. A plain reply is the blocks of an answer that came as one delta.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from lorakit.results import Completion, Delta
from lorakit.server.service.protocol import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        """Of a call, the JSON of its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class Opened:
    block: Block


@dataclass(frozen=True)
class Grown:
    block: Block
    text: str


@dataclass(frozen=True)
class Closed:
    block: Block


Change = Opened | Grown | Closed


class BlockSplitter:
    """A closed block cannot be opened again, and only the next call shows that a call is over.

    So what the model writes after its first call is kept for a block at the end.
    """

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._after_calls: dict[Kind, list[str]] = {"reasoning": [], "text": []}

    def push(self, delta: Delta) -> Iterator[Change]:
        """Each change is made only when it is reached, so its block is as it was at that moment."""
        yield from self._write("reasoning", delta.reasoning)
        yield from self._write("text", delta.text)
        for piece in delta.tool_calls:
            yield from self._call(piece)
        if delta.completion:
            yield from self._finish(delta.completion)

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if not text:
            return
        current = self.blocks[-1].kind if self.blocks else None
        if current == "call":
            self._after_calls[kind].append(text)
            return
        if current != kind:
            yield from self._open(kind)
        yield self._grow(text)

    def _call(self, piece: Json) -> Iterator[Change]:
        function = piece["function"]
        if "id" in piece:
            yield from self._open("call", piece["id"], function["name"])
        if function["arguments"]:
            yield self._grow(function["arguments"])

    def _finish(self, completion: Completion) -> Iterator[Change]:
        if self.blocks and self.blocks[-1].kind == "call":
            whole_calls = {call["id"] for call in completion.tool_calls}
            self.blocks[-1].is_cut_off = self.blocks[-1].call_id not in whole_calls
        for kind, pieces in self._after_calls.items():
            if pieces:
                yield from self._open(kind)
                yield self._grow("".join(pieces))
        if not self.blocks:  # clients read the first block without asking if there is one
            yield from self._open("text")
        self.blocks[-1].is_cut_off = completion.finish_reason == "length"
        yield Closed(self.blocks[-1])

    def _open(self, kind: Kind, call_id: str = "", tool_name: str = "") -> Iterator[Change]:
        if self.blocks:
            yield Closed(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id, tool_name))
        yield Opened(self.blocks[-1])

    def _grow(self, text: str) -> Grown:
        self.blocks[-1].pieces.append(text)
        return Grown(self.blocks[-1], text)


def blocks_of(whole_answer: Delta) -> list[Block]:
    changes = BlockSplitter().push(whole_answer)
    return [change.block for change in changes if isinstance(change, Closed)]
