"""An adapter's chat template gives what transformers gives, and cannot harm the engine."""

import gc
import sys

import psutil
import pytest
import tiny

from lorakit import Engine, LorakitError
from lorakit.text import sandbox

EVERY_FEATURE = """{{ bos_token }}{{ strftime_now("%%") }}{{ documents is none }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson(indent=1, sort_keys=true) }}{% endgeneration %}
{% endfor %}
{{ dict(tools=tools) | tojson }}{{ seen.count }}{% if add_generation_prompt %}{{ eos_token }}{% endif %}
"""


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, device="cpu") as engine:
        yield engine


def load(engine, folder, template):
    (folder / "chat_template.jinja").write_text(template)
    engine.load_adapter("own", folder)


def workers():
    return {child for child in psutil.Process().children() if sandbox.__name__ in " ".join(child.cmdline())}


def test_it_renders_as_in_transformers(engine, scratch_adapter):
    load(engine, scratch_adapter, EVERY_FEATURE)
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "<é>\n🙂", "name": None}]
    tools = [{"type": "function", "function": {"name": "clock"}}]
    expected = engine.tokenizer.apply_chat_template(
        messages, tools, chat_template=EVERY_FEATURE, tokenize=False, add_generation_prompt=True
    )
    assert engine.render(messages, adapter="own", tools=tools) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 0.2 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "more than 0.2 seconds"),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "wrote more than"),
        pytest.param(
            "{{ ('a' * 2 * 10 ** 9) | length }}",
            "MiB of memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's memory"),
        ),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'adapter_config.json' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_bad_one_fails_its_own_request(engine, scratch_adapter, monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 0.2)
    load(engine, scratch_adapter, template)
    with pytest.raises(LorakitError, match=f"chat template refused.*{message}"):
        engine.chat("Hello", adapter="own")
    load(engine, scratch_adapter, "{{ messages[0].content }}")
    assert engine.render("Hello", adapter="own") == "Hello"


def test_a_worker_starts_on_need_is_replaced_and_ends_with_its_engine(make_engine, scratch_adapter):
    engine, others = make_engine(), workers()
    load(engine, scratch_adapter, tiny.TEMPLATE)
    assert (engine.render("Hello", adapter="own"), workers() - others) == (engine.render("Hello"), set())
    load(engine, scratch_adapter, "Mine")
    assert [engine.render("Hello", adapter="own") for _ in range(2)] == ["Mine"] * 2
    (worker,) = workers() - others
    worker.kill()
    worker.wait()
    assert engine.render("Hello", adapter="own") == "Mine"
    engine.close()
    gc.collect()
    assert workers() <= others
