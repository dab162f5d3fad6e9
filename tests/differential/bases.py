"""A family's model, with its adapters and its cold engines. Each is made when a case first needs it, and kept."""

import copy
import re
import shutil
from functools import cache

import tiny
import tiny_recurrent
import torch
import transformers as hf
from differential.cases import CLASSIFIERS, INVOCATION, KINDS
from differential.families import write_checkpoint
from peft import PeftModel
from quantized.test_crossings import round_to_nf4
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from lorakit import Engine

# In a model with experts, PEFT moves these names to them, where it has only plain LoRA.
_FEED_FORWARD = ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3")
_ROUTERS = ("gate.weight", "router.weight")


class Base:
    def __init__(self, family, folder):
        self.family = family
        self.folder = folder
        self.model = folder / "model"
        self.processor = family.write(self.model)
        # As in published files, so that dtype="bfloat16" starts from the weights that PEFT has.
        tiny.edit_tensors(self.model / "model.safetensors", _on_bfloat16_values)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(self.model)
        auto = hf.AutoModelForImageTextToText if "images" in family.traits else hf.AutoModelForCausalLM
        self._original = auto.from_pretrained(self.model, dtype=torch.float32, attn_implementation="eager")
        self.vocabulary_size = len(self._original.get_output_embeddings().weight)
        self._cold_engines = {}
        self.oracle = cache(self._oracle)

    def checkpoint(self, name):
        """With None, the one that is not quantised."""
        folder = self.folder / (name or "model")
        if not folder.exists():
            write_checkpoint(self.model, folder, name)
        return folder

    def speculative(self, case):
        """The engine's option. A noisy copy guesses right often and not always."""
        if case.drafter in ("off", "ngram"):
            return case.drafter
        if case.drafter == "itself":
            return self.checkpoint(case.checkpoint)
        folder = self.folder / case.drafter
        if case.drafter == "stranger" and not folder.exists():
            tiny_recurrent.make_model(folder, "lfm3", sliding_window=18)
            self.tokenizer.save_pretrained(folder)  # to which some families add tokens as it loads
        if not folder.exists():
            torch.manual_seed(0)
            tiny.edit_tensors(
                shutil.copytree(self.model, folder) / "model.safetensors",
                lambda tensors: {key: each + 0.005 * torch.randn_like(each) for key, each in tensors.items()},
            )
        return folder

    def adapter(self, kind):
        folder = self.folder / kind
        if not folder.exists():
            tiny.make_adapter(self._fresh(kind), folder, KINDS.index(kind), **{"task_type": None} | self._config(kind))
            # It is used on the noisy copy and on quantised files too, where that name would bring a warning.
            tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
        return folder

    def cold_engine(self, case):
        """It reuses nothing, guesses nothing, and reads a prompt in one step. Its adapters are named by their kinds."""
        key = case.checkpoint, *case.weights.items()
        if key not in self._cold_engines:
            options = {"prefix_caching": False, "speculative": "off", "max_batch_tokens": 1024, "kv_cache_tokens": 1024}
            options |= {"threads": 1} if case.is_exact else {}
            self._cold_engines[key] = Engine(self.checkpoint(case.checkpoint), device="cpu", **case.weights, **options)
        engine = self._cold_engines[key]
        for kind in sorted(case.kinds - set(engine.adapters)):
            engine.load_adapter(kind, self.adapter(kind))
        return engine

    def close(self):
        for engine in self._cold_engines.values():
            engine.close()

    def _oracle(self, kind, is_nf4):
        model = self._fresh(kind)
        if is_nf4:
            round_to_nf4(model, self.folder)
            # In Gemma 4, that is more than the head.
            for name in get_keys_to_not_convert(self._original):
                if f"{name}.weight" in model.state_dict():
                    model.get_submodule(name).load_state_dict(self._original.get_submodule(name).state_dict())
        return (PeftModel.from_pretrained(model, self.adapter(kind)) if kind else model).eval()

    def _fresh(self, kind):
        """transformers has no classifier for some families, so every classifier is the language model with a head."""
        model = copy.deepcopy(self._original)
        if kind in CLASSIFIERS:
            torch.manual_seed(0)
            model.score = torch.nn.Linear(model.config.get_text_config().hidden_size, CLASSIFIERS[kind], bias=False)
        return model

    def _config(self, kind):
        model = self._original
        names = {module: name for name, module in model.named_modules()}
        head = model.get_output_embeddings()
        linear = [name for module, name in names.items() if type(module) in (torch.nn.Linear, Conv1D)]
        linear.remove(names[head])
        if "experts" in self.family.traits:
            linear = [name for name in linear if not name.endswith(_FEED_FORWARD)]
        if self.family.name == "mamba":  # PEFT refuses one, and the model never calls the other
            linear = [name for name in linear if not name.endswith(("out_proj", "dt_proj"))]
        decoder = set(model.get_decoder().modules())
        in_decoder = [name for name in linear if model.get_submodule(name) in decoder]
        norms = [name for module, name in names.items() if module in decoder and _is_norm(module)]
        stacks = [name for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name]
        routers = [name for name, _ in model.named_parameters() if name.endswith(_ROUTERS) and "shared" not in name]
        # Activated LoRA needs rows that are tokens. PEFT loses track of them in these.
        on_tokens = [name for name in in_decoder if not re.search("cross_attn|kv_b_proj|shared_expert|router", name)]
        invocation = self.tokenizer.encode(INVOCATION, add_special_tokens=False)
        targets, config = {
            "plain": (linear, {}),
            "rslora": (in_decoder[::3], {"r": 19, "use_rslora": True}),
            "dora": (linear[::2], {"use_dora": True, "bias": "all"}),
            "saved": (linear[1::2], {"lora_bias": True, "modules_to_save": [norms[0], norms[-1], names[head]]}),
            "tables": ([names[model.get_input_embeddings()], names[head]], {}),
            "activated": (on_tokens, {"alora_invocation_tokens": invocation, "task_type": "CAUSAL_LM"}),
            "experts": (in_decoder[:1], {"target_parameters": stacks + routers}),
            "classifier": (linear, {"modules_to_save": ["score"]}),
            "reward": (in_decoder[::2], {"modules_to_save": ["score"], "use_dora": True}),
        }[kind]
        return config | {"target_modules": "|".join(map(re.escape, targets))}


def _is_norm(module):
    return "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), torch.Tensor)


def _on_bfloat16_values(tensors):
    return {key: each.bfloat16().to(each.dtype) if each.is_floating_point() else each for key, each in tensors.items()}
