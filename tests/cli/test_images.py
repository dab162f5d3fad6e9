import json

import pytest
from tiny_vision import picture

from lorakit.cli.repl.attachments import read_attachment

A, B = picture(1), picture(2)


@pytest.fixture(autouse=True)
def files(tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b c.png")


def test_generate_takes_images_from_flags_and_lines(run, tiled, open_seeing, tmp_path):
    expected = [open_seeing(tiled).chat("Hi", images=images, max_tokens=4).token_ids for images in ([A, B], [B])]
    (tmp_path / "in.jsonl").write_text('"Hi"\n{"prompt": "Hi", "images": ["b c.png"]}\n')
    flags = "--model", tiled.folder, "--max-tokens", 4, "--image", "a.png", "--image", "b c.png"
    result = run("generate", *flags, "--input", "in.jsonl")
    assert [json.loads(line)["token_ids"] for line in result.out.splitlines()] == expected


def test_a_bad_image_is_refused_before_the_model_loads(run):
    result = run("generate", "--model", "./none", "--image", "gone.png", "Hi")
    assert (result.code, "--image gone.png" in result.err) == (1, True)


@pytest.mark.parametrize("on_a_server", [False, True])
def test_an_image_stays_with_its_turn_through_retry_save_and_open(run, tiled, open_seeing, tmp_path, on_a_server):
    engine = open_seeing(tiled)
    source = ("--url", engine.serve(port=0).url) if on_a_server else ("--model", tiled.folder)
    script = "/image gone.png", "/image b c.png", "/image off", "/image a.png", "Hi", "/retry", "More", "/save one.json"
    result = run("chat", *source, "--max-tokens", 4, stdin="\n".join([*script, "/open one.json", "/save two.json"]))
    assert "gone.png) cannot be read" in result.err
    assert "Attached a.png, 50 x 31" in result.err
    assert (tmp_path / "one.json").read_text() == (tmp_path / "two.json").read_text()
    messages = json.loads((tmp_path / "two.json").read_text())["messages"]
    assert messages[1]["content"] == engine.chat("Hi", images=A, max_tokens=4).text
    assert messages[2]["content"] == "More"
    assert messages[3]["content"] == engine.chat(messages[:3], max_tokens=4).text


def test_an_attachment_has_the_type_of_its_content(tmp_path):
    A.save(tmp_path / "photo.png", "JPEG")
    A.save(tmp_path / "phone", "MPO", save_all=True, append_images=[B])
    kinds = [read_attachment(tmp_path / name)[0].partition(";")[0] for name in ("a.png", "photo.png", "phone")]
    assert kinds == ["data:image/png", "data:image/jpeg", "data:image/jpeg"]


def test_a_saved_chat_cannot_name_a_local_file(run, tiled, tmp_path):
    question = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Hi"}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Ho"}]
    (tmp_path / "chat.json").write_text(json.dumps({"format": "lorakit-chat", "version": 1, "messages": messages}))
    assert "with data URLs" in run("chat", "--model", tiled.folder, stdin="/open chat.json").err


def test_verify_reaches_an_adapter_that_is_only_on_the_tower(run, seeing, tmp_path):
    adapter = seeing.make_adapter(
        tmp_path / "tower", target_modules=r".*(vision|visual).*\.0\..*(fc2|down_proj)", lora_alpha=64
    )
    result = run("adapters", "verify", adapter, "--model", seeing.folder, "--json")
    report = json.loads(result.out)
    assert report["largest_difference"] < 1e-4 < 0.01 < report["distance_from_base"]
