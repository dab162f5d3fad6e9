import shutil

import pytest
import tiny
from tokenizers import processors

from lorakit import LorakitError, Request

USER = {"role": "user", "content": "Hello"}


def test_chat_sends_what_render_shows(engine):
    rendered = engine.render("Hello", system="Be brief")
    assert rendered == "<s>system\nBe brief</s><s>user\nHello</s><s>assistant\n"
    sent = engine.chat([USER], system="Be brief", max_tokens=1).prompt_token_ids
    assert sent == engine.tokenizer(rendered).input_ids


def test_render_takes_what_chat_takes(engine):
    request = Request("Hello", system="Be brief", max_tokens=1)
    assert engine.render(request, temperature=1) == engine.render("Hello", system="Be brief")
    with pytest.raises(LorakitError, match="Did you mean 'system'"):
        engine.render("Hello", sytem="Be brief")


def test_openai_spellings_read_the_same(engine):
    messages = [{"role": "developer", "content": "Be brief"}, {**USER, "content": [{"type": "text", "text": "Hello"}]}]
    assert engine.render(messages) == engine.render("Hello", system="Be brief")


def test_a_request_may_bring_its_own_system_message(engine):
    first, second = engine.chat([Request("Hello", system="Mine"), Request([USER])], system="Shared", max_tokens=1)
    assert "Mine" in engine.tokenizer.decode(first.prompt_token_ids)
    assert "Shared" in engine.tokenizer.decode(second.prompt_token_ids)


def test_the_start_token_is_added_to_text_and_never_doubled_in_chat(make_engine, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save_pretrained(folder)
    engine = make_engine(folder)
    for call in (engine.generate, engine.chat):
        first, second = call("Hello", max_tokens=1).prompt_token_ids[:2]
        assert first == 0 != second


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        (["one", "two"], {}, "ambiguous"),
        ([], {}, "empty"),
        ("", {}, "empty"),
        (7, {}, "string or a list of messages"),
        ([{"content": "Hello"}], {}, r"messages\[0\].role"),
        ([USER, {"role": "user"}], {}, r"messages\[1\].content"),
        ([{**USER, "content": "\ud83d"}], {}, "lone surrogate"),
        ([{**USER, "content": [{"type": "input_audio"}]}], {}, "is audio"),
        ([{"role": "system", "content": "One"}, USER], {"system": "Two"}, "already start with a system"),
        ("Hello", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ],
)
def test_a_bad_conversation_is_refused(engine, messages, settings, message):
    with pytest.raises(LorakitError, match=message):
        engine.chat(messages, **settings)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")],
)
def test_a_template_that_is_missing_or_objects_is_reported(make_engine, model, tmp_path, template, message):
    path = shutil.copytree(model, tmp_path / "model") / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    with pytest.raises(LorakitError, match=message):
        make_engine(path.parent).chat("Hello")
