"""llama.cpp's gain on the prompts of speculation.py, at its default settings. Needs the gguf package."""

import argparse
from functools import partial

from harness import llama
from harness.files import prepare
from harness.measuring import interleaved, ratios, report, seconds
from harness.servers import Server
from harness.speculation_prompts import CHATS, EDITS

PROMPTS = {"edit": EDITS, "chat": CHATS}
ONE_SLOT = ["--parallel", "1", "--ctx-size", "1024"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    files, flags = prepare(arguments.model), ["--spec-type", "ngram-simple"]
    if arguments.speculative != "ngram":
        flags = ["--spec-type", "draft-simple", "--model-draft", str(llama.base(prepare(arguments.speculative)))]

    def run(server: Server, pair: int) -> float:
        messages = [{"role": "user", "content": PROMPTS[arguments.workload][pair]}]
        body = {"messages": messages, "max_tokens": arguments.max_tokens, "temperature": 0, "cache_prompt": False}
        return seconds(server.post, "/v1/chat/completions", body)

    with llama.server(files, ONE_SLOT) as plain, llama.server(files, ONE_SLOT + flags) as speculating:
        times = interleaved(partial(run, plain), partial(run, speculating), 10)
    report(f"llama.cpp, {arguments.workload}", ratios(*times), "x")
    report("  seconds with speculation", times[1], "s")


if __name__ == "__main__":
    main()
