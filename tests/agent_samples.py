"""What the scripted model of the server's tests is given, and says."""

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
