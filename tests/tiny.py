"""Tiny random models and adapters, made by the real transformers and PEFT, and PEFT as the oracle."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TEXT = "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the warm sun all day."
VOCABULARY = 300
END = 1
COMMAND = str(Path(sys.executable).with_name("lorakit"))
# No size is a multiple of the kernels' panel of 16.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": END,
    "pad_token_id": None,
}


def make_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def make_model(folder, model_type="llama", dtype=torch.float32, shard="1GB", **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms and biases start at values that would hide a mistake. Experts' biases are matrices.
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_tuned(model, seed=1, **config):
    """A PeftModel whose trainable weights have all moved, as training would move them."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"}
    tuned = get_peft_model(
        oracle(model) if not isinstance(model, torch.nn.Module) else model, LoraConfig(**defaults | config)
    )
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return tuned.eval()


def make_adapter(model, folder, seed=1, **config):
    make_tuned(model, seed, **config).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(edit(tensors), path, metadata={"format": "pt"})


def oracle(model, adapter=None, dtype=torch.float32, vocabulary=None):
    """A fresh base with only this adapter."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


def oracle_logprobs(model, tokens):
    """[positions, vocabulary]"""
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def distance(completion, model):
    """The largest difference from the oracle in any log-probability of the prompt or the answer."""
    tokens = completion.prompt_token_ids + completion.token_ids
    expected = oracle_logprobs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    return float((torch.tensor(completion.prompt_logprobs[1:] + completion.logprobs) - expected).abs().max())


SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True}


def assert_equals_peft(completion, model, adapter=None):
    assert distance(completion, oracle(model, adapter)) < 1e-3
    if adapter:
        assert distance(completion, oracle(model)) > 0.05


def essence(completion):
    """What must have the same bits however a request is run."""
    return (
        completion.token_ids,
        completion.text,
        completion.finish_reason,
        completion.logprobs,
        completion.prompt_logprobs,
    )


def tokens(count, seed=0):
    return torch.randint(2, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_nothing_held(engine):
    stats = engine.stats()
    held = ("requests_running", "requests_waiting", "kv_blocks_in_use", "adapters_pinned", "image_tiles_pinned")
    held += ("window_blocks_in_use", "state_slots_in_use")
    assert {name: stats[name] for name in held} == dict.fromkeys(held, 0)
