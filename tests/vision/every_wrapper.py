"""Each model whose text runs on the fast path without its towers, against PEFT. Run it with `make test-towers`."""

import pytest
import tiny
import transformers as hf
from tiny_towers import check_text_only, make_wrapper
from tiny_vision import DELTA_NET

from lorakit.models.towers import PLAIN_ON_TEXT

HYBRID = {"layer_types": ["conv", "full_attention"]}
TEXT = {"granite": {"logits_scaling": 3.0}, "lfm2": HYBRID, "lfm3": HYBRID, "qwen3_5_text": DELTA_NET}


@pytest.mark.parametrize("model_type", PLAIN_ON_TEXT)
def test_text_equals_peft(make_engine, tmp_path, model_type):
    text_type = hf.AutoConfig.for_model(model_type).get_text_config().model_type
    try:
        folder = make_wrapper(tmp_path / "model", model_type, text_type, **TEXT.get(text_type, {}))
    except ImportError as error:
        pytest.skip(str(error))
    engine = make_engine(folder, backend="cpu")
    check_text_only(engine, folder, tmp_path / "adapter")
    tiny.assert_nothing_held(engine)
