"""Tiny random models whose towers lorakit does not run."""

import pytest
import tiny
import torch
import transformers as hf
from peft import PeftModel
from tiny_vision import picture

from lorakit import LorakitError
from lorakit.models.towers import model_class

DEPTHS = ("num_hidden_layers", "depth", "encoder_layers", "num_layers", "num_res_blocks")


def with_one_layer(config):
    shallow = {name: 1 for name in DEPTHS if type(config.get(name)) is int}
    return config | shallow | {name: config[name][:1] for name in ["layer_types"] if config.get(name)}


def make_wrapper(folder, model_type, text_type, towers=None, **text):
    """`towers` changes their configs. Otherwise they keep their published widths, and get one layer."""
    stated = hf.AutoConfig.for_model(model_type).to_dict()
    parts = {name: with_one_layer(part) for name, part in stated.items() if name.endswith("_config") and part}
    for name, changes in (towers or {}).items():
        parts[name] |= changes
    config = hf.AutoConfig.for_model(
        model_type, **parts | {"text_config": tiny.SHAPE | {"model_type": text_type} | text}
    )
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.get_decoder().parameters():
            parameter.add_((0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def oracle(folder, adapter=None):
    config = hf.AutoConfig.from_pretrained(folder)
    base = model_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


def check_text_only(engine, folder, adapter):
    """With an adapter that is on the towers too."""
    tiny.make_adapter(oracle(folder), adapter, target_modules="all-linear", task_type=None)
    engine.load_adapter("it", adapter)
    completion = engine.generate(tiny.TEXT, adapter="it", **tiny.SCORED)
    assert tiny.distance(completion, oracle(folder, adapter)) < 1e-3
    assert tiny.distance(completion, oracle(folder)) > 0.05
    with pytest.raises(LorakitError, match="takes only text, and no image"):
        engine.chat("Hi", images=picture(1))
