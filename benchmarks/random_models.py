"""Write a model with random weights in a published model's shape, and print its folder.

Speed does not depend on the values of the weights. The tokenizer is the default model's.
"""

import argparse
from pathlib import Path

import torch
from harness.files import CACHE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lorakit.base.options import DEFAULT_MODEL

SHAPES = {
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "block_ff_dim": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    # Its language model, without the vision tower.
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    },
}


def random_model(name: str) -> Path:
    """It is written once, and kept in the user's cache."""
    folder = CACHE / "random" / name
    if not folder.exists():
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
        config = AutoConfig.for_model(**SHAPES[name], **special, tie_word_embeddings=True)
        torch.manual_seed(0)
        unfinished = folder.with_name(f"{name}.unfinished")
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished)
        tokenizer.save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    print(random_model(parser.parse_args().shape))


if __name__ == "__main__":
    main()
