"""A response, whole or as events. Each block of the answer is one item of its `output`."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from itertools import count

from lorakit.results import Completion, Delta
from lorakit.server.protocols.blocks import Block, BlockSplitter, Change, Closed, Grown, Opened, blocks_of
from lorakit.server.protocols.responses.bodies import ResponseBody
from lorakit.server.protocols.responses.tools import functions_in
from lorakit.server.service.protocol import Json, Piece, Run

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseWriter:
    def __init__(self, body: ResponseBody, run: Run) -> None:
        self._request_id = run.ids[0]
        self._functions = {function.name: function for function in functions_in(body.tools)}
        self._sequence_numbers = count()
        self._started: Json = {
            "id": f"resp_{self._request_id}",  # a trace knows the request by this id too
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or run.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.echo(),
        }

    def whole(self, answer: Delta) -> Json:
        assert answer.completion is not None
        return self._finished(blocks_of(answer), answer.completion)

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncGenerator[Json, None]:
        yield self._event("response.created", response=self._started)
        yield self._event("response.in_progress", response=self._started)
        splitter = BlockSplitter()
        async for piece in pieces:
            for change in splitter.push(piece.delta):
                for event in self._events_of(change):
                    yield event
            if piece.delta.completion:
                response = self._finished(splitter.blocks, piece.delta.completion)
                yield self._event(f"response.{response['status']}", response=response)

    def failure_events(self, reply: Json) -> list[Json]:
        """Some clients look for the first of these, and some only for the second."""
        error = reply["error"]
        code = error["code"] or "server_error"
        failed = self._started | {"status": "failed", "error": {"code": code, "message": error["message"]}}
        return [
            self._event("error", code=code, message=error["message"], param=error["param"], error=error),
            self._event("response.failed", response=failed),
        ]

    def _finished(self, blocks: list[Block], completion: Completion) -> Json:
        response = self._started | {"output": [self._item(block) for block in blocks], "usage": _usage(completion)}
        if completion.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def _events_of(self, change: Change) -> Iterator[Json]:
        match change:
            case Opened(block):
                item = self._item(block) | {"status": "in_progress"}
                if block.kind == "call":
                    yield self._event("response.output_item.added", output_index=block.index, item=item)
                    return
                yield self._event("response.output_item.added", output_index=block.index, item=item | {"content": []})
                yield self._event("response.content_part.added", **self._place(block), part=_part(block))
            case Grown(block, text):
                yield self._content_event(block, "delta", delta=text)
            case Closed(block):
                if block.kind == "call":
                    yield self._content_event(block, "done", name=self._item(block)["name"], arguments=block.text)
                else:
                    yield self._content_event(block, "done", text=block.text)
                    yield self._event("response.content_part.done", **self._place(block), part=_part(block))
                yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        function = self._functions.get(block.tool_name)
        names = function.as_called() if function else {"name": block.tool_name}
        return item | {"type": "function_call", "call_id": block.call_id, **names, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._request_id}{block.index}"

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return place

    def _content_event(self, block: Block, stage: str, **fields: object) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_EVENT_PREFIXES[block.kind]}.{stage}", **self._place(block), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(completion: Completion) -> Json:
    output_tokens = len(completion.token_ids)
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": completion.prompt_tokens + output_tokens,
    }
