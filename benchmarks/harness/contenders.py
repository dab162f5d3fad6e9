"""Each contender as a context manager that yields `run(calls, clients)`."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import torch

from harness import llama
from harness.files import Files
from harness.servers import Server, serving
from harness.workloads import ADAPTER_NAMES, Call, Run

LORAKIT = os.environ.get("LORAKIT", str(Path(sys.executable).with_name("lorakit")))
# The longest workload's prompt and answer fit in this many tokens.
_SLOT_TOKENS = 2304


def lorakit_with(files: Files, flags: list[str]) -> AbstractContextManager[Server]:
    command = [LORAKIT, "serve", "--model", str(files.model), "--prefix-caching", *flags]
    command += shlex.split(os.environ.get("LORAKIT_FLAGS", ""))
    return serving(command, files.work, {"LORAKIT_SPECULATIVE": "off"})


def lorakit(files: Files) -> AbstractContextManager[Server]:
    return lorakit_with(files, [f"--adapter={name}={folder}" for name, folder in files.adapters.items()])


def llama_server(files: Files, slots: int) -> AbstractContextManager[Server]:
    adapters = ",".join(str(llama.adapter(files, name)) for name in ADAPTER_NAMES)
    flags = ["--lora", adapters, "--lora-init-without-apply"]
    flags += ["--parallel", str(slots), "--ctx-size", str(_SLOT_TOKENS * slots)]
    return llama.server(files, flags, lambda name: {"lora": [{"id": ADAPTER_NAMES.index(name), "scale": 1.0}]})


def vllm(files: Files) -> AbstractContextManager[Server]:
    command = [os.environ.get("VLLM", "vllm"), "serve", str(files.model), "--dtype", "bfloat16"]
    command += ["--max-model-len", "4096", "--enable-prefix-caching", *shlex.split(os.environ.get("VLLM_FLAGS", ""))]
    command += ["--enable-lora", "--max-loras", "16", "--max-lora-rank", "16"]
    command += ["--lora-modules", *(f"{name}={folder}" for name, folder in files.adapters.items())]
    variables = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    return serving(command, files.work, variables)


@contextmanager
def peft(files: Files) -> Iterator[Run]:
    """transformers + PEFT in this process, all calls as one mixed-adapter batch, in its faster dtype."""
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    yield peft_runner(files.model, files.adapters, dtype, "cpu")


def peft_runner(model: Path, adapters: dict[str, Path], dtype: torch.dtype, device: str) -> Run:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    first, *others = adapters
    tuned = PeftModel.from_pretrained(base, adapters[first], adapter_name=first, autocast_adapter_dtype=False)
    for name in others:
        tuned.load_adapter(adapters[name], adapter_name=name, autocast_adapter_dtype=False)
    tuned.to(device).eval()

    @torch.inference_mode()
    def run(calls: list[Call], clients: int) -> list[str]:
        prompts, count = torch.tensor([call.prompt for call in calls], device=device), calls[0].new_tokens
        settings = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
        if any(call.adapter != first for call in calls):  # the active adapter alone takes a faster path
            settings["adapter_names"] = [call.adapter for call in calls]
        made = tuned.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **settings)
        return [str(row[-count:]) for row in made.tolist()]

    return run


ALL = {
    "lorakit": lorakit,
    "llama1": partial(llama_server, slots=1),
    "llama16": partial(llama_server, slots=16),
    "vllm": vllm,
    "peft": peft,
}
