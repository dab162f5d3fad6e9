"""llama.cpp's gain on the prompts of speculation.py, at its default settings. Needs the gguf package."""

import argparse
import os
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import to_gguf
from files import CACHE
from huggingface_hub import snapshot_download
from measuring import interleaved, ratios, report, seconds
from servers import Server, serving
from speculation_prompts import CHATS, EDITS

from lorakit.machine import usable_cores

PROMPTS = {"edit": EDITS, "chat": CHATS}


def gguf_of(hub_id: str) -> Path:
    path = CACHE / hub_id.replace("/", "--") / "base.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        to_gguf.write_base(
            Path(snapshot_download(hub_id, allow_patterns=["*.json", "model.safetensors", "*.txt"])), path
        )
    return path


def llama(model: Path, flags: list[str]) -> AbstractContextManager[Server]:
    package = Path(os.environ.get("LLAMA_CPP", CACHE / "llama-cpp-python"))
    command = [str(package / "bin/llama-server"), "--model", str(model), "--threads", str(usable_cores())]
    command += ["--parallel", "1", "--ctx-size", "1024", *flags]
    return serving(command, model.parent, {"LD_LIBRARY_PATH": str(package / "lib")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    model, flags = gguf_of(arguments.model), ["--spec-type", "ngram-simple"]
    if arguments.speculative != "ngram":
        flags = ["--spec-type", "draft-simple", "--model-draft", str(gguf_of(arguments.speculative))]

    def run(server: Server, pair: int) -> float:
        messages = [{"role": "user", "content": PROMPTS[arguments.workload][pair]}]
        body = {"messages": messages, "max_tokens": arguments.max_tokens, "temperature": 0, "cache_prompt": False}
        return seconds(server.post, "/v1/chat/completions", body)

    with llama(model, []) as plain, llama(model, flags) as speculating:
        times = interleaved(partial(run, plain), partial(run, speculating), 10)
    report(f"llama.cpp, {arguments.workload}", ratios(*times), "x")
    report("  seconds with speculation", times[1], "s")


if __name__ == "__main__":
    main()
