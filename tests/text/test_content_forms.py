"""Content in parts gives what apply_chat_template gives, unless the template would lose or garble it."""

import pytest
from text.chat_tokenizers import CHATML, oracle, parts, prompt_of, say, with_markers

EACH = "{{% for message in messages %}}[{}]{{% endfor %}}"
LABELLED = (
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}({{ part.text }}){% endfor %}{% endif %}"
)


@pytest.mark.parametrize("template", [CHATML, EACH.format(LABELLED), EACH.format("{{ message.content | tojson }}")])
@pytest.mark.parametrize("texts", [["One "], ["One ", " two"]])
def test_a_template_that_reads_parts_gets_them(template, texts):
    tokenizer = with_markers(template=template)
    messages = [say(parts(*texts), role) for role in ("system", "user", "assistant", "tool")]
    assert prompt_of(tokenizer, messages).text == oracle(tokenizer, messages)


@pytest.mark.parametrize(
    "content",
    [
        "{{ '' + message.content }}",
        "{{ message.content | trim }}",
        "{{ message.content if message.content is string }}",
        "{{ message.content[0].text }}",
    ],
    ids=["raises", "garbles", "drops", "reads only the first"],
)
def test_otherwise_the_parts_are_joined_by_line_breaks(content):
    tokenizer = with_markers(template=EACH.format(content))
    assert prompt_of(tokenizer, [say(parts("One", "two"))]).text == "[One\ntwo]"


def test_each_role_gets_the_form_that_is_read_for_it():
    tokenizer = with_markers(
        template="{{ messages[0].content + ':' if messages[0].role == 'system' }}" + EACH.format(LABELLED)
    )
    messages = [say(parts("a", "b"), "system"), say(parts("c", "d"))]
    assert prompt_of(tokenizer, messages).text == "a\nb:[a\nb][(c)(d)]"
