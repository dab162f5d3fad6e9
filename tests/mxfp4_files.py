"""Gives a gpt-oss random experts in MXFP4, in the layout of the published files."""

import shutil

import tiny
import torch


def write_mxfp4(full, folder):
    """Gives the blocks and the scales, by the key of the tensor that they replace."""
    shutil.copytree(full, folder)
    generator = torch.Generator().manual_seed(0)
    packed = {}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 125, groups, dtype=torch.uint8, generator=generator)
            scales[:, 1, 0] = 0  # as for a group of zeros
            packed[key] = blocks, scales
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        return tensors

    tiny.edit_tensors(folder / "model.safetensors", pack)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return packed
