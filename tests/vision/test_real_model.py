import pytest
import tiny
import tiny_vision
from drawn_pictures import QUESTION, draw
from transformers import AutoProcessor

from lorakit import Engine

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_smolvlm_with_the_bundled_adapter_equals_peft_in_float32(request):
    adapter, picture = request.config.rootpath / "adapters" / "shapes", draw("green", "square", "top")
    with Engine(MODEL, adapters={"shapes": adapter}, device="cpu", dtype="float32", max_image_tiles=1) as engine:
        completion = engine.chat(QUESTION, images=picture, adapter="shapes", **tiny.SCORED)
        text = engine.render(QUESTION, images=picture)
    processor = AutoProcessor.from_pretrained(MODEL, backend="pil", do_image_splitting=False)
    assert tiny_vision.Oracle(MODEL, processor).distance(completion, text, [picture], adapter) < 1e-3
    assert completion.text.startswith(" green square, top")
