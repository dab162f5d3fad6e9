"""What every type of model must do: equal PEFT, with the base and two adapters in one batch."""

import copy

import tiny
import tiny_types
import torch
from transformers.pytorch_utils import Conv1D

from lorakit import Request

# PEFT refuses this one on Mamba's types, since their fused kernels would pass it by.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_FEED_FORWARD = ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3")
CHUNK = 23  # max_batch_tokens: the longer prompts take several steps, which end inside windows and blocks


def load_adapters(engine, model, folder):
    """Plain LoRA on all projections and experts, and DoRA on some of them beside the tables and a saved norm.

    Gives the models that were saved. They are the oracle, since PEFT loses some of Laguna's tensors on loading.
    """
    base = tiny_types.load_model(model)
    names = {module: name for name, module in base.named_modules()}
    head = base.get_output_embeddings()
    linear = [name for module, name in names.items() if _takes_lora(module, name, base.config) and module is not head]
    experts = [name for name, tensor in base.named_parameters() if tensor.ndim == 3 and "expert" in name.lower()]
    norms = [name for module, name in names.items() if "Norm" in type(module).__name__ and _has_weight(module)]
    tables = [names[module] for module in (base.get_input_embeddings(), head) if _is_bare(module)]
    # PEFT moves these names to the experts, which cannot have DoRA.
    for_dora = [name for name in linear if not (experts and name.endswith(_FEED_FORWARD))][::2]
    configs = {
        "plain": {"target_modules": _pattern(linear), "target_parameters": experts or None},
        "dora": {"target_modules": _pattern(for_dora + tables), "use_dora": True, "modules_to_save": norms[-1:]},
    }
    tuned = {}
    for seed, (name, config) in enumerate(configs.items()):
        tuned[name] = tiny.make_tuned(copy.deepcopy(base), seed, task_type=None, **config)
        tuned[name].save_pretrained(folder / name)
        engine.load_adapter(name, folder / name)
    return {None: base} | tuned


def assert_equals_peft(engine, oracles):
    """In prefill and in decode, within a window and past it, and at the very end of the context."""
    document = tiny.tokens(tiny_types.CONTEXT)
    longest = min(engine.stats()["max_model_len"], tiny_types.CONTEXT) - 6
    lengths = dict.fromkeys(oracles, (5, 45)) | {None: (1, longest)}
    requests = [Request(document[:length], adapter=name) for name in oracles for length in lengths[name]]
    completions = engine.generate(requests, **tiny.SCORED | {"max_tokens": 6})
    for name, oracle in oracles.items():
        own = [done for done in completions if done.adapter == name]
        assert max(tiny.distance(done, oracle) for done in own) < 1e-3, name
        assert name is None or tiny.distance(own[-1], oracles[None]) > 0.01, name
    tiny.assert_nothing_held(engine)


def _takes_lora(module, name, config):
    is_refused = config.model_type in _MAMBA_TYPES and name.endswith("out_proj")
    is_plain = type(module) in (torch.nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    return is_plain and not is_refused


def _is_bare(table):
    """LoRA is refused on one with further parameters, such as Inkling's, which has a norm in it."""
    return table is not None and {name for name, _ in table.named_parameters()} <= {"weight", "bias"}


def _has_weight(module):
    return isinstance(getattr(module, "weight", None), torch.Tensor)


def _pattern(names):
    return "|".join(name.replace(".", r"\.") for name in names)
