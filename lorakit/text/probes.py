"""Made-up messages for finding out what a template does.

Its source and the model's name can both mislead.
"""

from collections.abc import Mapping

from lorakit.text.messages import Content, Message

TEXT = "A probe."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": TEXT,
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    }
]
_CALL_ID = "probe0001"  # Mistral's templates insist on nine letters or digits


def message(role: str, content: Content = TEXT) -> Message:
    if role == "tool":
        return {"role": role, "content": content, "name": "probe", "tool_call_id": _CALL_ID}
    return {"role": role, "content": content}


def call(arguments: Mapping[str, object] | None = None) -> Message:
    function = {"name": "probe", "arguments": arguments or {}}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return message("assistant", "") | {"tool_calls": calls}


def conversation_with(role: str, content: Content = TEXT, others: Content = TEXT) -> list[Message]:
    """The shortest usual conversation in which `role` says `content`. The user's other messages say `others`."""
    own = message(role, content)
    user = message("user", others)
    conversations = {
        "system": [own, user],
        "user": [own],
        "assistant": [user, own, user],
        "tool": [user, call(), own],
    }
    return conversations[role]
