"""Puts a conversation's calls and results in the form that a model's template can show."""

from collections import deque

from lorakit.text.calls import short_id
from lorakit.text.messages import Message
from lorakit.text.parsers.syntax import CallSyntax


def with_short_ids(messages: list[Message]) -> list[Message]:
    """A result without an id answers the earliest call that has none yet."""
    fitted = []
    unanswered: deque[str] = deque()
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            given = message["tool_calls"]
            ids = [short_id(call.get("id") or (place, index)) for index, call in enumerate(given)]
            calls = [call | {"id": call_id} for call, call_id in zip(given, ids, strict=True)]
            unanswered = deque(ids)
            fitted.append(message | {"tool_calls": calls})
        elif message["role"] == "tool":
            next_id = unanswered.popleft() if unanswered else place
            fitted.append(message | {"tool_call_id": short_id(message.get("tool_call_id") or next_id)})
        else:
            fitted.append(message)
    return fitted


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Splits a message with several calls into one for each, which its result follows."""
    fitted = []
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        if len(message.get("tool_calls", ())) < 2:
            fitted.append(message)
            continue
        first_result = place
        while place < len(messages) and messages[place]["role"] == "tool":
            place += 1
        fitted += _interleaved(message, messages[first_result:place])
    return fitted


def with_calls_as_text(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    fitted = []
    for message in messages:
        if "tool_calls" not in message:
            fitted.append(message)
            continue
        rest = dict(message)
        functions = [call["function"] for call in rest.pop("tool_calls")]
        fitted.append(with_text(rest, syntax.write_calls(functions), separator=""))
    return fitted


def with_system_message(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": ""}, *messages]


def with_text(message: Message, text: str, separator: str) -> Message:
    """With `text` after its content."""
    content = message["content"]
    if not content:
        return message | {"content": text}
    if isinstance(content, str):
        return message | {"content": content + separator + text}
    return message | {"content": [*content, {"type": "text", "text": separator + text}]}


def _interleaved(message: Message, results: list[Message]) -> list[Message]:
    """Results go by their ids, or in their order if the ids do not pair them with the calls."""
    calls = message["tool_calls"]
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    answered = [places.get(str(result.get("tool_call_id"))) for result in results]
    if len(places) < len(calls) or None in answered:
        answered = [min(place, len(calls) - 1) for place in range(len(results))]

    turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    turns[0] = [message | {"tool_calls": calls[:1]}]
    for place, result in zip(answered, results, strict=True):
        turns[place or 0].append(result)
    return [each for turn in turns for each in turn]
