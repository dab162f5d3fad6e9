"""Requests share one budget of pixels, and an image is decoded no more often than it must be."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from tiny_vision import picture, scored

from lorakit import LorakitError
from lorakit.engine.images import reader
from lorakit.models.vision import decoding
from lorakit.models.vision.budget import PIXEL_BUDGET, PixelBudget


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def decodes(monkeypatch):
    """For each image that intake decodes, how many claims on the budget were held at the time."""
    held = []

    def decode(name, source):
        held.append(len(PIXEL_BUDGET._granted))
        return decoding.decode(name, source)

    monkeypatch.setattr(reader, "decode", decode)
    return held


def test_claims_go_in_order_of_arrival_but_a_step_goes_first(eventually):
    budget = PixelBudget(10)
    order = []

    def claim(name, pixels, **options):
        with budget.claim(pixels, **options):
            order.append(name)

    with ThreadPoolExecutor(3) as threads, budget.claim(6):
        claim("fits beside it", 4)
        threads.submit(claim, "over the limit", 99)
        eventually(lambda: len(budget._waiting) == 1)
        threads.submit(claim, "small", 1)
        eventually(lambda: len(budget._waiting) == 2)
        threads.submit(claim, "step", 5, urgent=True)
        eventually(lambda: len(budget._waiting) == 3)
        assert order == ["fits beside it"]
    assert order == ["fits beside it", "step", "over the limit", "small"]


def test_images_that_do_not_fit_together_are_decoded_in_turn(seeing, open_seeing, decodes, monkeypatch, eventually):
    engine = open_seeing(seeing)
    monkeypatch.setattr(PIXEL_BUDGET, "limit", 300 * 200 * 3 // 2)
    images = [saved(picture(seed, (300, 200))) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads, PIXEL_BUDGET.claim(PIXEL_BUDGET.limit):
        answers = [threads.submit(engine.chat, "Hi", images=image, max_tokens=1) for image in images]
        eventually(lambda: len(PIXEL_BUDGET._waiting) == 3)
        assert engine.chat("Text goes on meanwhile", max_tokens=1).error is None
        assert decodes == []
    assert [answer.result().error for answer in answers] == [None] * 3
    assert decodes == [1, 1, 1]


def test_a_cancelled_request_stops_waiting(tiled, open_seeing, decodes, eventually):
    core = open_seeing(tiled)._core
    cancelled = threading.Event()
    with ThreadPoolExecutor(1) as thread, PIXEL_BUDGET.claim(PIXEL_BUDGET.limit):
        call = thread.submit(core.prepare, "Hi", {"images": picture(1)}, chat=True, cancelled=cancelled)
        eventually(lambda: PIXEL_BUDGET._waiting)
        cancelled.set()
        with pytest.raises(LorakitError, match="cancelled"):
            call.result(timeout=30)
    assert (decodes, len(PIXEL_BUDGET._waiting)) == ([], 0)


def test_a_damaged_image_gives_its_claim_back(tiled, open_seeing, decodes):
    with pytest.raises(LorakitError, match="cut short"):
        open_seeing(tiled).chat("Hi", images=saved(picture(1))[:200])
    assert (decodes, PIXEL_BUDGET._granted) == ([1], {})


def test_a_file_is_decoded_once_for_many_answers_and_questions(tiled, open_seeing, decodes):
    engine = open_seeing(tiled)
    file = saved(picture(1))
    engine._core.prepare("Hi", {"images": file}, chat=True, copies=8)
    assert len(decodes) == 1
    again = engine.generate("<s>And <image> now", images=file, **scored(tiled))
    assert len(decodes) == 1
    assert tiled.distance(again, "<s>And <image> now", [picture(1)]) < 1e-3
    engine.chat("Hi", images=file, cache_salt="another client", max_tokens=1)
    assert len(decodes) == 2


def test_a_large_jpeg_reaches_the_model_at_its_full_size(tiled, open_seeing):
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    file = saved(Image.fromarray(noise), "JPEG")
    text = "<s>See <image> now"
    completion = open_seeing(tiled).generate(text, images=file, **scored(tiled))
    assert tiled.distance(completion, text, [Image.open(io.BytesIO(file))]) < 1e-3

    reduced = Image.open(io.BytesIO(file))
    reduced.draft(None, (48, 36))  # still no smaller than the processor makes it
    assert tiled.distance(completion, text, [reduced]) > 1e-3


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(("orientation", "size"), [(3, (301, 203)), (6, (203, 301))])
def test_checking_a_file_finds_what_decoding_it_would(kind, orientation, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(picture(1, (301, 203)), kind, exif=exif)
    assert decoding.check_file("It", file) == decoding.ImageFile(file, f"image/{kind.lower()}", size)
    assert decoding.decode("It", file).size == size
    with pytest.raises(LorakitError, match="cut short"):
        decoding.check_file("It", file[:-300])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "I", "F", "I;16"])
def test_strips_give_the_pixels_of_the_whole(mode, monkeypatch):
    chance = np.random.default_rng(0)
    if mode in ("I", "F", "I;16"):
        values = chance.integers(0, 256, (31, 20))
        values[-1] *= 200  # only the last strip shows that the range is 16 bits
        image = Image.fromarray(values.astype({"I": np.int32, "F": np.float32, "I;16": np.uint16}[mode]))
    else:
        image = Image.fromarray(chance.integers(0, 256, (31, 20, 4), np.uint8)).convert(mode)
    whole = decoding.decode("It", image)
    digest = decoding.digest_of(whole)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 4 * 20)
    assert decoding.decode("It", image).tobytes() == whole.tobytes()
    assert decoding.digest_of(whole) == digest
