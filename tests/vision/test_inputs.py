"""The ways to give an image, and what is refused."""

import base64
import io
import json
import os
import pickle
import shutil
import struct
import zlib
from dataclasses import asdict, replace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny_vision import IMAGE, TEMPLATE, picture
from tokenizers import Tokenizer, processors

from lorakit import LorakitError, LorakitWarning
from lorakit.models.vision.decoding import decode
from lorakit.models.vision.sources import MAX_FILE_BYTES

A, B = picture(1), picture(2)
QUICK = {"max_tokens": 3, "ignore_eos": True, "logprobs": True}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_part(image):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"},
    }


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]


def test_every_way_to_give_images_is_the_same_request(tiled, open_seeing, tmp_path):
    engine, path = open_seeing(tiled, prefix_caching=False), tmp_path / "b.bmp"
    B.save(path)
    first = engine.chat("Hi", images=[A, B], **QUICK)
    others = [
        engine.chat("Hi", images=(saved(A), str(path)), **QUICK),
        engine.chat(user(url_part(A), {"type": "image", "path": path}), **QUICK),
        engine.chat(user({"type": "image"}, url_part(B)), images=A, **QUICK),
        engine.generate(engine.render("Hi", images=[A, B]), images=[A, B], **QUICK),
        engine.generate(first.prompt_token_ids, images=[A, B], **QUICK),
    ]
    assert [tiny.essence(other) for other in others] == [tiny.essence(first)] * 5
    assert first._repr_html_().count("<img") == 2
    assert engine.compare("Hi", [None, "language"], images=A, max_tokens=1)._repr_html_().count("<img") == 1


def test_a_template_that_reads_only_parts_keeps_plain_text(tiled, open_seeing):
    assert open_seeing(tiled).render("Hi", system="Be brief") == "<s>system\nBe brief</s><s>user\nHi</s><s>assistant"


def test_drawing_on_an_image_after_the_call_changes_nothing():
    canvas = A.copy()
    kept = decode("It", canvas)
    canvas.paste("black", (0, 0, 9, 9))
    assert kept.tobytes() == A.tobytes()


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(A.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert {decode("It", each).tobytes() for each in (data, Image.open(io.BytesIO(data)))} == {A.tobytes()}


def palette(**options):
    image = Image.new("P", (2, 2), 0)
    image.putpalette([10, 20, 30])
    return saved(image, **options)


@pytest.mark.parametrize(
    ("given", "colour"),
    [
        (saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        (palette(transparency=0), (255, 255, 255)),
        (palette(), (10, 20, 30)),
        (saved(Image.new("L", (2, 2), 77)), (77, 77, 77)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (saved(Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))), (100, 100, 100)),
        (Image.new("I", (2, 2), 100 * 257), (100, 100, 100)),
        (Image.new("F", (2, 2), 0.2), (51, 51, 51)),
    ],
    ids=range(10),
)
def test_modes(given, colour):
    assert decode("It", given).getpixel((1, 1)) == colour


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 2000), (2000, 1), (1, 200_000)])
def test_odd_sizes(seeing, open_seeing, size):
    assert open_seeing(seeing).chat("Hi", images=picture(1, size), **QUICK).finish_reason == "length"


def claiming(width, height):
    data = saved(A)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (b"", "Image 0 is damaged"),
        ([A, saved(A)[:200]], "Image 1 is damaged or cut short"),
        (saved(A, "EPS"), "none of the formats"),
        (claiming(9000, 9000), "9000 x 9000, is over the limit"),
        (claiming(90_000, 90_000), "over the limit of 64 million pixels"),
        (lambda: bytes(MAX_FILE_BYTES + 1), "limit of 20 MiB"),
        ([A] * 17, "at most 16 images"),
        (Image.new("RGB", (0, 5)), "is empty"),
        ("no/such.png", "no/such.png.*cannot be read"),
        (os.devnull, "not a file"),
        ("https://example.invalid/a.png", "fetches nothing"),
        ("data:image/png;base64,@@", "not a valid data URL"),
        ([5], "must be a Pillow image"),
    ],
    ids=range(13),
)
def test_bad_images_are_refused(tiled, open_seeing, images, cause):
    with pytest.raises(LorakitError, match=cause):
        open_seeing(tiled).chat("Hi", images=images() if callable(images) else images)


def test_placeholders_must_match_the_images(tiled, open_seeing):
    engine = open_seeing(tiled)
    for call, cause in [
        (lambda: engine.chat("What is <image>?"), "1 of <image>, for 0 images"),
        (lambda: engine.generate("Hi", images=A), "0 of <image>, for 1 images"),
        (lambda: engine.generate([5, IMAGE]), "1 image tokens, and its images fill 0"),
        (lambda: engine.generate([IMAGE, 5] * 45, images=A), "split by others"),
        (lambda: engine.chat(user({"type": "image"})), "1 image parts to fill"),
    ]:
        with pytest.raises(LorakitError, match=cause):
            call()


def test_a_text_model_refuses_images(engine):
    for call in (lambda: engine.generate("Hi", images=A), lambda: engine.chat(user(url_part(A)))):
        with pytest.raises(LorakitError, match="takes only text"):
            call()
    assert engine.chat("Hi", images=[], **QUICK).finish_reason == "length"


@pytest.mark.parametrize(("limit", "tiles"), [(None, 5), (99, 5), (5, 5), (4, 1), (1, 1)])
def test_max_image_tiles(tiled, open_seeing, limit, tiles):
    completion = open_seeing(tiled, max_image_tiles=limit).chat("Hi", images=A, **QUICK)
    assert completion.prompt_token_ids.count(IMAGE) == 9 * tiles


def test_mllama_cannot_have_fewer_tiles(vision_models, open_seeing):
    with pytest.raises(LorakitError, match="always computes 4"):
        open_seeing(vision_models("mllama"), max_image_tiles=1)


@pytest.fixture
def copied(vision_models, tmp_path):
    return lambda family: shutil.copytree(vision_models(family).folder, tmp_path / family)


def test_the_tokenizer_adds_a_start_token_unless_the_prompt_begins_with_one(make_engine, copied):
    tokenizer = Tokenizer.from_file(path := str((folder := copied("llava")) / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(path)
    done = make_engine(folder).generate(["<image> the tag <s>", "<s><image> the tag <s>"], images=A, max_tokens=1)
    assert done[0].prompt_token_ids == done[1].prompt_token_ids
    assert done[0].prompt_token_ids[:2] == [0, IMAGE]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_wins_over_the_tokenizers_and_an_adapters_copy(
    make_engine, copied, tiled, tmp_path, file
):
    folder, adapter = copied("idefics3"), shutil.copytree(tiled.adapters["language"], tmp_path / "adapter")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text("{}")
    tiny.edit_json(folder / file, chat_template=TEMPLATE)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    (adapter / "chat_template.jinja").write_text(tiny.TEMPLATE)
    engine, messages = make_engine(folder, adapters={"it": adapter}), user(url_part(A), {"type": "text", "text": "Oh"})
    assert {engine.render(messages, adapter=name) for name in (None, "it")} == {"<s>user\n[<image>OhHi</s><s>assistant"}
    assert "OhHi" in engine.render(user({"type": "text", "text": "Oh"}))


def test_a_template_is_probed_once_and_again_when_it_changes(open_seeing, tiled, monkeypatch):
    engine = open_seeing(tiled)
    engine.tokenizer.chat_template = "{{ messages[0].content }}"
    apply = Mock(wraps=engine.tokenizer.apply_chat_template)
    monkeypatch.setattr(engine.tokenizer, "apply_chat_template", apply)
    assert engine.render("Hi") == "Hi"
    apply.reset_mock()
    assert (engine.render("Ho"), apply.call_count) == ("Ho", 1)
    engine.tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert engine.render("Hi") == "Hi"


def test_an_answer_about_an_image_is_plain_data_and_keeps_its_thumbnail(open_seeing, tiled):
    done = open_seeing(tiled).chat("Hi", images=A, **QUICK)
    assert json.loads(json.dumps(asdict(done)))["text"] == done.text
    for copy in (done, replace(done, id="other"), pickle.loads(pickle.dumps(done))):
        assert copy._repr_html_().count("data:image/jpeg") == 1


def test_a_large_image_that_cannot_be_tiled_is_warned_of(make_engine, copied):
    settings = json.loads((path := copied("qwen2_5_vl") / "processor_config.json").read_text())
    settings["image_processor"]["size"]["longest_edge"] = 10**6
    path.write_text(json.dumps(settings))
    engine = make_engine(path.parent, max_model_len=1024)
    with pytest.warns(LorakitWarning, match="max_image_tiles"), pytest.raises(LorakitError, match="context holds"):
        engine.chat("Hi", images=picture(1, (140, 140)))
