"""Each contender as a context manager that yields `run(calls, clients)`."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness import llama
from harness.files import Files
from harness.servers import Server, serving
from harness.workloads import ADAPTER_NAMES, Call, Run
from lorakit.base.machine import usable_cores

LORAKIT = os.environ.get("LORAKIT", str(Path(sys.executable).with_name("lorakit")))
# The longest workload's prompt and answer fit in this many tokens.
_SLOT_TOKENS = 2304
_OPENVINO_CACHE_GIGABYTES = 2


def lorakit_with(files: Files, flags: list[str], program: str = LORAKIT) -> AbstractContextManager[Server]:
    command = [program, "serve", "--model", str(files.model), "--prefix-caching", *flags]
    command += shlex.split(os.environ.get("LORAKIT_FLAGS", ""))
    return serving(command, files.work, {"LORAKIT_SPECULATIVE": "off"})


def lorakit(files: Files, *flags: str, program: str = LORAKIT) -> AbstractContextManager[Server]:
    adapters = [f"--adapter={name}={folder}" for name, folder in files.adapters.items()]
    return lorakit_with(files, [*adapters, *flags], program)


def int8(files: Files) -> AbstractContextManager[Server]:
    return lorakit(files, "--quantize=int8")


def nf4(files: Files) -> AbstractContextManager[Server]:
    return lorakit(files, "--quantize=nf4")


def baseline(files: Files) -> AbstractContextManager[Server]:
    """Another version of lorakit."""
    if "LORAKIT_BASELINE" not in os.environ:
        raise SystemExit("Set LORAKIT_BASELINE to the lorakit command of the version to compare with.")
    return lorakit(files, program=os.environ["LORAKIT_BASELINE"])


def llama_server(files: Files, slots: int, kind: str | None = None) -> AbstractContextManager[Server]:
    adapters = ",".join(map(str, llama.adapters(files)))
    flags = ["--lora", adapters, "--lora-init-without-apply"]
    flags += ["--parallel", str(slots), "--ctx-size", str(_SLOT_TOKENS * slots)]
    return llama.server(files, flags, _llama_adapter_fields, kind=kind)


def _llama_adapter_fields(name: str) -> dict:
    return {"lora": [{"id": ADAPTER_NAMES.index(name), "scale": 1.0}]}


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
    """transformers + PEFT in this process, all calls as one mixed-adapter batch where PEFT can mix them."""
    yield peft_runner(files.model, files.adapters, peft_dtype(), "cpu")


def peft_dtype() -> torch.dtype:
    """The faster one on this processor."""
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def peft_runner(model: Path, adapters: dict[str, Path], dtype: torch.dtype, device: str) -> Run:
    tuned = load_in_peft(model, adapters, dtype, device)
    is_on_experts = bool(tuned.active_peft_config.target_parameters)
    return lambda calls, clients: (generate_merged if is_on_experts else generate_in_peft)(tuned, calls)


def load_in_peft(model: Path, adapters: dict[str, Path], dtype: torch.dtype, device: str) -> Any:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    first, *others = adapters
    tuned = PeftModel.from_pretrained(base, adapters[first], adapter_name=first, autocast_adapter_dtype=False)
    for name in others:
        tuned.load_adapter(adapters[name], adapter_name=name, autocast_adapter_dtype=False)
    return tuned.to(device).eval()


@torch.inference_mode()
def generate_in_peft(tuned: Any, calls: list[Call]) -> list[str]:
    prompts = torch.tensor([call.prompt for call in calls], device=tuned.device)
    count = calls[0].new_tokens
    settings = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    if any(call.adapter != tuned.active_adapter for call in calls):  # the active adapter alone takes a faster path
        settings["adapter_names"] = [call.adapter for call in calls]
    made = tuned.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **settings)
    return [str(row[-count:]) for row in made.tolist()]


def generate_merged(tuned: Any, calls: list[Call]) -> list[str]:
    """PEFT's best for adapters on experts. It cannot mix them, and unmerged it folds one in again for each token."""
    answers = []
    for name, batch in groupby(calls, lambda call: call.adapter):
        tuned.set_adapter(name, inference_mode=True)
        tuned.merge_adapter()
        answers += generate_in_peft(tuned, list(batch))
        tuned.unmerge_adapter()
    return answers


@contextmanager
def openvino(files: Files) -> Iterator[Run]:
    """OpenVINO GenAI in this process, with float16 weights. It runs the base alone, as after merging one adapter."""
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report its use
    from openvino import Tensor
    from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, SchedulerConfig

    scheduling = SchedulerConfig()
    scheduling.cache_size = _OPENVINO_CACHE_GIGABYTES
    threads = {"INFERENCE_NUM_THREADS": usable_cores()}
    pipeline = ContinuousBatchingPipeline(llama.converted_base(files, "F16"), scheduling, "CPU", threads)

    def run(calls: list[Call], clients: int) -> list[str]:
        prompts = [Tensor(np.array([call.prompt])) for call in calls]
        limits = [GenerationConfig(max_new_tokens=call.new_tokens, ignore_eos=True) for call in calls]
        answers = [result.m_generation_ids[0] for result in pipeline.generate(prompts, limits)]
        if [len(answer) for answer in answers] != [call.new_tokens for call in calls]:
            raise RuntimeError("OpenVINO did not make as many tokens as were asked for")
        return [str(answer) for answer in answers]

    yield run


# Other engines that do the whole job. The rest are compared one by one.
PEERS = ("llama1", "llama16", "vllm", "peft")
WITHOUT_ADAPTERS = ("openvino",)
ALL = {
    "lorakit": lorakit,
    "int8": int8,
    "nf4": nf4,
    "baseline": baseline,
    "openvino": openvino,
    "llama1": partial(llama_server, slots=1),
    "llama16": partial(llama_server, slots=16),
    # It never batches different adapters, so one slot is its best in `mixed` too.
    "Q4_K_M": partial(llama_server, slots=1, kind="Q4_K_M"),
    "Q8_0": partial(llama_server, slots=1, kind="Q8_0"),
    "vllm": vllm,
    "peft": peft,
}
