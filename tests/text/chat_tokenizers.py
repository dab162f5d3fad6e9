"""Tiny tokenizers with turn markers, and the way from messages to token ids without a model."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lorakit.text.chat_encoding import encode_chat
from lorakit.text.chat_prompt import render_chat
from lorakit.text.messages import parse_conversation
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import parse_tool_set

# It reads parts, names, tools, calls and results, and drops earlier thoughts.
CHATML = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }} Call with <tool_call></tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}{{ message.name }}
{% if message.role == "tool" %}<tool_response>{% endif %}
{%- if message.content is string %}{{ message.content.split("</think>")[-1] }}
{%- else %}{% for part in message.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- for call in message.tool_calls %}<tool_call>{{ call.function.arguments }}</tool_call>{% endfor %}
{%- if message.role == "tool" %}</tool_response>{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>"""
MARKERS = ["<|im_start|>", "<|im_end|>", "<tool_response>", "</tool_response>"]
OTHERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<URGENT>", "\n\n", "user"]


def byte_level(merges=()):
    """One token for each byte, and one for each merge."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def with_markers(backend=None, template=CHATML, special=True):
    backend = backend or byte_level()
    backend.add_special_tokens(["<|endoftext|>", *(MARKERS if special else [])])
    backend.add_tokens([*([] if special else MARKERS), *OTHERS])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template)


def prompt_of(tokenizer, messages, tools=None, context=8192):
    chat_tokenizer = ChatTokenizer(tokenizer, None, frozenset())
    conversation = parse_conversation(messages, None, [])
    return render_chat(chat_tokenizer, conversation, parse_tool_set(tools, None, None), context)


def ids_of(tokenizer, messages, tools=None, context=8192):
    return encode_chat(tokenizer, prompt_of(tokenizer, messages, tools, context), False, context)


def oracle(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)


def say(content, role="user", **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool(**fields):
    return {"type": "function", "function": {"name": "clock", **fields}}
