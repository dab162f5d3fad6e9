"""What the scripted model of the server's tests is given, and says."""

# It shows all that a request can hold, so that a test can read in the prompt what arrived.
AGENT_TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% if reasoning_effort %}<s>effort\n{{ reasoning_effort }}</s>{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }} }'
    "\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
OSLO = '{"city": "Oslo"}'
ROME = '{"city": "Rome"}'


def call(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments} }}\n</tool_call>'


FULL_ANSWER = f"<think>Two cities.</think>Asking.{call(OSLO)}{call(ROME)}"
# How the prompt ends once that answer and its results have been sent back.
AFTER_RESULTS = f"<s>assistant\n{FULL_ANSWER}</s><s>tool\nSnow</s><s>tool\nSun</s><s>assistant\n"
