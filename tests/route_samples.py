"""Valid bodies that use most fields of the routes for agents and for tasks. They suit `versatile_options`."""

from agent_samples import CITY, OSLO

_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 1, "cache_salt": "mine", "model": "plain"}
_TEMPLATE = {"chat_template_kwargs": {"enable_thinking": True}, "continue_final_message": False}
_SCHEMA = {
    "type": "object",
    "properties": {
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 3},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-C]+$", "maxLength": 4}, {"enum": [None, 1.5]}]},
    },
    "required": ["days"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31, "multipleOf": 1}},
}
_FUNCTION = {"name": "weather", "description": "Of a city", "parameters": CITY, "strict": True}

_ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
    {"type": "function_call", "call_id": "a", "name": "weather", "namespace": "sky", "arguments": OSLO},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Snow"}]},
]
_RESPONSE = _SAMPLING | {"max_output_tokens": 5, "instructions": "Help.", "stream": False}
RESPONSES = [
    _RESPONSE
    | _TEMPLATE
    | {
        "input": _ITEMS,
        "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **_FUNCTION}]}],
        "tool_choice": {"type": "function", "name": "weather", "namespace": "sky"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low"},
        "metadata": {"run": "7"},
        "include": ["reasoning.encrypted_content"],
    },
    _RESPONSE | {"input": "Days?", "stream": True, "text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
    _RESPONSE | {"input": "A code?", "regex": "[a-z]{2}\\d+", "logit_bias": {"7": 2.0}, "min_tokens": 1},
]

_DOCUMENT = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "A"}}
_THOUGHT = {"type": "thinking", "thinking": "Ask.", "signature": ""}
_TURNS = [
    {"role": "user", "content": [_DOCUMENT, {"type": "text", "text": "Oslo?"}]},
    {"role": "assistant", "content": [_THOUGHT, {"type": "tool_use", "id": "a", "name": "weather", "input": {"x": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Snow", "is_error": False}]},
]
_HELLO = [{"role": "user", "content": "Hello"}]
_MESSAGE = _SAMPLING | {"max_tokens": 5, "system": [{"type": "text", "text": "Help."}], "stream": False}
MESSAGES = [
    _MESSAGE
    | _TEMPLATE
    | {
        "messages": _TURNS,
        "tools": [{"name": "weather", "input_schema": _SCHEMA, "input_examples": [{"days": [1]}], "strict": False}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
    _MESSAGE
    | {"messages": _HELLO, "stream": True, "output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
    _MESSAGE | {"messages": [*_HELLO, {"role": "assistant", "content": "Well"}], "stop_sequences": ["dog"]},
    _MESSAGE | {"messages": _HELLO, "choice": ["yes", "no"], "stop_token_ids": [9], "repetition_penalty": 1.2},
]

_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
_CHAT = [*_HELLO, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "tool_call_id": "a", "content": "Sun"}]
_INPUTS = [
    {"input": ["The fox", "The dog sleeps"], "truncate_prompt_tokens": 3, "cache_salt": "mine"},
    {"input": [[5, 6], [7]]},
    {
        "messages": _CHAT,
        "tools": [{"type": "function", "function": _FUNCTION}],
        "add_generation_prompt": True,
        "chat_template_kwargs": {"reasoning_effort": "low"},
    },
]
_POOLING = {"dimensions": 8, "pooling": "mean", "prompt": "Query: ", "encoding_format": "base64"}

BODIES = {
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/classify": [each | {"model": "mood", "use_activation": False} for each in _INPUTS],
    "/v1/embeddings": [each | {"model": "search"} for each in [*_INPUTS, _INPUTS[0] | _POOLING]],
}
