"""A message, whole or as events."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from pydantic_core import from_json

from lorakit.results import Completion, Delta
from lorakit.server.protocols.anthropic.bodies import MessageBody
from lorakit.server.protocols.blocks import Block, BlockSplitter, Change, Closed, Grown, Opened, blocks_of
from lorakit.server.service.protocol import Json, Piece, Run

# Nothing is signed or checked here, but some clients drop a thought that has no signature.
_SIGNATURE = "unsigned"
# For each kind of block, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, body: MessageBody, run: Run) -> None:
        self._max_tokens = body.max_tokens
        self._started: Json = {
            "id": f"msg_{run.ids[0]}",  # a trace knows the request by this id too
            "type": "message",
            "role": "assistant",
            "model": body.model or run.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # How much of it is cached is not known yet. The last event gives all the counts again.
            "usage": {"input_tokens": run.prompt_lengths[0], "output_tokens": 0},
        }

    def whole(self, answer: Delta) -> Json:
        completion = answer.completion
        assert completion is not None
        content = [_content(block) for block in blocks_of(answer)]
        return self._started | self._ending(completion) | {"content": content, "usage": _usage(completion)}

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncGenerator[Json, None]:
        yield {"type": "message_start", "message": self._started}
        splitter = BlockSplitter()
        async for piece in pieces:
            for change in splitter.push(piece.delta):
                for event in _events_of(change):
                    yield event
            if completion := piece.delta.completion:
                yield {"type": "message_delta", "delta": self._ending(completion), "usage": _usage(completion)}
                yield {"type": "message_stop"}

    def _ending(self, completion: Completion) -> Json:
        reason = self._stop_reason(completion)
        stop_sequence = completion.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, completion: Completion) -> str:
        if completion.finish_reason == "length":
            is_at_limit = len(completion.token_ids) >= self._max_tokens
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if completion.tool_calls:
            last_arguments = completion.tool_calls[-1]["function"]["arguments"]
            # A client runs the calls unless it is told this, and it cannot see that an input is only a start.
            return "tool_use" if _parse_input(last_arguments) is not None else "max_tokens"
        return "end_turn" if completion.stop_string is None else "stop_sequence"


def _events_of(change: Change) -> Iterator[Json]:
    match change:
        case Opened(block):
            content = _content(block)
            if block.kind == "reasoning":
                content["signature"] = ""
            yield {"type": "content_block_start", "index": block.index, "content_block": content}
        case Grown(block, text):
            delta_type, field = _DELTAS[block.kind]
            yield _delta_event(block, {"type": delta_type, field: text})
        case Closed(block):
            if block.kind == "reasoning":
                yield _delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE})
            yield {"type": "content_block_stop", "index": block.index}


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = _parse_input(block.text) or {}  # a stream opens the block before it has any
    return {"type": "tool_use", "id": block.call_id, "name": block.tool_name, "input": arguments}


def _parse_input(arguments: str) -> Json | None:
    try:
        parsed = from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _usage(completion: Completion) -> Json:
    """Here the three counts of input add up to the prompt."""
    return {
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(completion.token_ids),
        "output_tokens_details": {"thinking_tokens": completion.reasoning_tokens},
    }
