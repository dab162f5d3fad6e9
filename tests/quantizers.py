"""Quantised checkpoints as the real libraries write them, and those libraries as the oracle.

They are no dependency of lorakit: `make test-quantizers` installs them.
"""

import importlib.util
import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import tiny
import torch
import transformers as hf
from peft.import_utils import is_gptqmodel_available
from safetensors.torch import load_file, save_file

PACKERS = Path(__file__).parents[1] / "build/packers"
EAGER = {"dtype": torch.float32, "attn_implementation": "eager"}


@dataclass
class Bitsandbytes:
    kind: str = "nf4"
    double: bool = True
    options: dict = field(default_factory=dict)

    def open(self, full, auto=hf.AutoModelForCausalLM, **options):
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=self.kind, bnb_4bit_use_double_quant=self.double, **self.options
        )
        return in_float32(auto.from_pretrained(full, quantization_config=config, **options))

    def write(self, full, folder, auto=hf.AutoModelForCausalLM):
        copy_all_but_weights(full, folder)
        self.open(full, auto).save_pretrained(folder)

    def oracle(self, folder, auto=hf.AutoModelForCausalLM):
        model = auto.from_pretrained(folder, **EAGER)
        for parameter in model.parameters():
            if type(parameter) is torch.nn.Parameter:  # transformers leaves a skipped module in its stored type
                parameter.data = parameter.data.float()
        return in_float32(model)


def in_float32(model):
    """On a processor with AVX-512 BF16, bitsandbytes would compute in bfloat16."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


@dataclass
class CompressedTensors:
    groups: dict  # the arguments of the weights, by target
    ignore: tuple = ("lm_head",)

    def write(self, full, folder, auto=hf.AutoModelForCausalLM):
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
        from compressed_tensors.quantization.utils import calculate_qparams

        model = auto.from_pretrained(full)
        groups = {
            f"group_{index}": {"targets": [target], "weights": weights}
            for index, (target, weights) in enumerate(self.groups.items())
        }
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(self.ignore)))
        for module in model.modules():
            if not hasattr(module, "weight_scale"):
                continue
            arguments = module.quantization_scheme.weights
            grid = torch.atleast_2d(module.weight_scale).shape
            block = arguments.block_structure or [size // count for size, count in zip(module.weight.shape, grid)]  # noqa: B905
            weight = module.weight.detach().float()[None]
            largest = torch.nn.functional.max_pool2d(weight, block, ceil_mode=True)[0]
            smallest = -torch.nn.functional.max_pool2d(-weight, block, ceil_mode=True)[0]
            scale, zero = calculate_qparams(smallest, largest, arguments)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        copy_all_but_weights(full, folder)
        model.save_pretrained(folder)
        compressor.update_config(folder)

    def oracle(self, folder, auto=hf.AutoModelForCausalLM):
        if len(self.groups) > 1:
            # transformers would unpack every module by the first group. The library does it at the first call.
            model = auto.from_pretrained(folder, attn_implementation="eager")
            model(input_ids=torch.tensor([[2]]))
            return torch.nn.Module.float(model)
        config = hf.CompressedTensorsConfig(dequantize=True)
        return auto.from_pretrained(folder, quantization_config=config, **EAGER)


@dataclass
class BlockFloat8:
    block: tuple

    def write(self, full, folder):
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        config = hf.FineGrainedFP8Config(weight_block_size=self.block, modules_to_not_convert=["lm_head"])
        quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
        rewrite(full, folder, config.to_dict(), lambda weight: quantize.convert({"weight": weight}))

    def oracle(self, folder):
        config = hf.FineGrainedFP8Config(weight_block_size=self.block, dequantize=True)
        return hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **EAGER)


@dataclass
class Gptq:
    """GPTQModel packs and unpacks. The rounding is to the nearest level, which the files cannot show."""

    bits: int
    group_size: int
    sym: bool = False
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    def write(self, full, folder):
        rewrite(full, folder, {"quant_method": "gptq", **vars(self)}, self._pack)

    def oracle(self, folder):
        return unpacked(folder, self._unpack)

    def _layer(self, outputs, inputs):
        import_without_start_up()
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear

        return TorchLinear(self.bits, self.group_size, self.sym, self.desc_act, inputs, outputs)

    def _pack(self, weight):
        layer = self._layer(*weight.shape)
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (self.group_size if self.group_size > 0 else inputs)
        if self.desc_act:
            groups = groups[torch.randperm(inputs)]
        layer.pack_original(as_linear(weight), *levels(weight, groups, self.bits, self.sym), groups.int())
        if self.checkpoint_format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=self.bits, pack_dtype=torch.int32))
        return {leaf: getattr(layer, leaf) for leaf in ("qweight", "qzeros", "scales", "g_idx")}

    def _unpack(self, tensors):
        layer = self._layer(tensors["scales"].shape[1], len(tensors["g_idx"]))
        from gptqmodel.nn_modules.qlinear import PackableQuantLinear
        from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

        for leaf, tensor in tensors.items():
            setattr(layer, leaf, tensor.float() if leaf == "scales" else tensor.clone())
        if self.checkpoint_format == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, self.bits, torch.int32)
        return PackableQuantLinear.dequantize_weight(layer).T


@dataclass
class Awq:
    group_size: int

    def write(self, full, folder):
        settings = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True, **vars(self)}
        rewrite(full, folder, settings, self._pack)

    def oracle(self, folder):
        return unpacked(folder, self._unpack)

    def _pack(self, weight):
        import_without_start_up()
        from awq.modules.linear.gemm import WQLinear_GEMM

        groups = torch.arange(weight.shape[1]) // self.group_size
        scales, zeros = levels(weight, groups, 4, False)
        # It expects weights that are on their levels already.
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
        linear = as_linear((codes - zeros[:, groups]) * scales[:, groups])
        layer = WQLinear_GEMM.from_linear(linear, 4, self.group_size, False, scales.T, zeros.T)
        return {leaf: getattr(layer, leaf) for leaf in ("qweight", "qzeros", "scales")}

    def _unpack(self, tensors):
        import_without_start_up()
        from awq.utils.packing_utils import dequantize_gemm

        return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, self.group_size).T


@cache
def import_without_start_up():
    """Only their packing code is used. The packages' own start-up needs other versions of torch and transformers."""
    assert not is_gptqmodel_available()  # PEFT remembers this answer, and so leaves them alone
    sys.path.append(str(PACKERS))
    for name in ("awq", "gptqmodel", "gptqmodel.models"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["gptqmodel"].DEBUG_ON = False
    sys.modules["gptqmodel"].DEVICE_THREAD_POOL = None


def levels(weight, groups, bits, is_symmetric):
    """Scales and zero points, each [outputs, groups]."""
    runs = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    largest = torch.stack([run.amax(1) for run in runs], 1).clamp(min=0)
    smallest = torch.stack([run.amin(1) for run in runs], 1).clamp(max=0)
    if is_symmetric:
        scales = (2 * torch.maximum(largest, -smallest) / (2**bits - 1)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((largest - smallest) / (2**bits - 1)).half().float()
    zeros = (-smallest / scales).round()
    zeros[1, 0] = 0  # which GPTQ's first version cannot store without a borrow
    return scales, zeros


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def copy_all_but_weights(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))


def rewrite(full, folder, settings, pack):
    copy_all_but_weights(full, folder)
    tensors = load_file(full / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        packed = pack(tensors.pop(key).float())
        tensors |= {key.removesuffix("weight") + leaf: each.contiguous() for leaf, each in packed.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=json.loads(json.dumps(settings)))


def unpacked(folder, unpack):
    tensors = load_file(folder / "model.safetensors")
    for module in [key.removesuffix("qweight") for key in tensors if key.endswith(".qweight")]:
        leaves = [leaf for leaf in ("qweight", "qzeros", "scales", "g_idx") if module + leaf in tensors]
        tensors[f"{module}weight"] = unpack({leaf: tensors.pop(module + leaf) for leaf in leaves}).contiguous()
    config = hf.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model_class = hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **EAGER)


def integers(bits, **options):
    return {"type": "int", "num_bits": bits, "strategy": "group" if "group_size" in options else "channel", **options}


def floats(strategy, **options):
    return {"type": "float", "num_bits": 8, "strategy": strategy, **options}


FORMATS = {
    "nf4": Bitsandbytes(),
    "fp4": Bitsandbytes("fp4", double=False),
    "nf4-mixed": Bitsandbytes(
        options={"llm_int8_skip_modules": ["k_proj", "down_proj", "lm_head"], "bnb_4bit_quant_storage": torch.bfloat16}
    ),
    "gptq-4-act-order": Gptq(4, 32, desc_act=True),
    "gptq-4-symmetric": Gptq(4, -1, sym=True),
    "gptq-8-v2": Gptq(8, 32, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-8": Gptq(8, 64),
    "awq": Awq(32),
    "w4a16": CompressedTensors({"Linear": integers(4, group_size=32)}),
    "w4a16-asymmetric": CompressedTensors({"Linear": integers(4, group_size=16, symmetric=False)}),
    "w8a16": CompressedTensors({"Linear": integers(8)}),
    "fp8-channel": CompressedTensors({"Linear": floats("channel")}),
    "compressed-mixed": CompressedTensors(
        {
            "re:.*[qo]_proj": floats("tensor"),
            "re:.*(k|up)_proj": integers(8, group_size=32, symmetric=False),
            "re:.*down_proj": floats("block", block_structure=[48, 32]),
            "re:.*gate_proj": integers(4),
        }
    ),
    "fp8-block": BlockFloat8((16, 32)),
}
