"""Writes a file of each stored format with the present lorakit, so that every field and kind of event is in one.

When a format gains something, add a folder: `PYTHONPATH=tests python tests/formats/write_fixtures.py FOLDER [PART...]`.
Name the parts that changed, such as `requests`, or leave them out for all. A folder that has been released is never
written again. The first holds a base model and adapters, since random numbers may change, and `requests` runs on those.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import tiny
import tiny_tasks
import tiny_vision
import torch
from safetensors.torch import load_file, save_file
from tiny_vision import picture

from lorakit import Engine, Request

FIRST = Path(__file__).absolute().with_name("version-1")
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}\n</tool_call>'
    "{% endfor %}</s>{% endfor %}<s>assistant\n"
)
CLOCK = {"type": "function", "function": {"name": "clock"}}
ONE = {"max_tokens": 1, "ignore_eos": True}
WEIGHTS = "adapter_model.safetensors"


def lorakit(*arguments, stdin="", status=0):
    assert subprocess.run([tiny.COMMAND, *map(str, arguments)], input=stdin.encode(), check=False).returncode == status


def write_base(out):
    tiny.make_model(Path("base"), **SMALL)
    Path("base/chat_template.jinja").write_text(TOOLS_TEMPLATE)
    shutil.copytree("base", out / "base")


def write_converted(out):
    """With what PEFT itself makes of each."""
    settings = {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}
    tiny.make_adapter("base", Path("pickle"), **settings)
    tensors = load_file(f"pickle/{WEIGHTS}")
    torch.save({f"_orig_mod.{key}": tensor for key, tensor in tensors.items()}, "pickle/adapter_model.bin")
    Path("pickle", WEIGHTS).unlink()
    Path("pickle/chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    tiny.make_adapter("base", Path("run/checkpoint-7"), lora_bias=True, trainable_token_indices=[267], use_rslora=True)
    Path("mlx").mkdir()
    pair = {"lora_a": 0.1 * torch.randn(16, 2), "lora_b": 0.1 * torch.randn(2, 16)}
    save_file(
        {f"model.layers.1.self_attn.v_proj.{key}": each for key, each in pair.items()}, "mlx/adapters.safetensors"
    )
    Path("mlx/adapter_config.json").write_text('{"model": "base", "lora_parameters": {"rank": 2, "scale": 20.0}}')
    answers = {}
    for name in ("pickle", "run", "mlx"):
        lorakit("adapters", "convert", name, out / "converted" / name)
        peft, tokens = tiny.oracle("base", out / "converted" / name), tiny.make_tokenizer().encode("The lazy dog")
        answers[name] = {"token_ids": [], "logprobs": []}
        for _ in range(4):
            score, token = tiny.oracle_logprobs(peft, tokens + answers[name]["token_ids"])[-1].max(0)
            answers[name]["token_ids"].append(int(token))
            answers[name]["logprobs"].append(round(float(score), 5))
    (out / "converted" / "answers.json").write_text(json.dumps(answers) + "\n")


def write_requests(out):
    scores = {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": True}
    sampling = {"temperature": 0.7, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 3, "stop": ["END"]}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {"9": 1}}
    tools = {"tools": [CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    lines = [
        "Tromsø",
        {"id": "scored", "prompt": [267, 266], "adapter": "mlx", "max_tokens": 2, **scores},
        {"id": 3, "prompt": "Hi", "system": "Be brief.", "adapter": {"mlx": 0.5}, **sampling, **penalties},
        {"messages": [{"role": "user", "content": "Time?"}], "max_tokens": 99, **tools},
        {"prompt": "Hi", "adapter": None, "json_schema": {"const": 7}, "cache_salt": "mine"},
        {"prompt": "Hi", "ignore_eos": True, "images": []},
        {"prompt": "Spam?", "completion": "Yes.", "label": 1, "adapter": "mlx"},
        {"messages": [{"role": "user", "content": "Time?"}, {"role": "assistant", "tool_calls": [CLOCK]}]},
        {"prompt": "Hi", "temperature": -1},
    ]
    (out / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = "--input", out / "requests.jsonl", "--output", out / "answers.jsonl"
    models = "--model", FIRST / "base", "--adapter-dir", FIRST / "converted", "--device", "cpu"
    lorakit("generate", *models, "--max-tokens", 3, *files, status=1)


@contextmanager
def traced(engine, path):
    with engine, engine.trace(path.with_suffix(".jsonl")), engine.trace(f"{path}-no-text.jsonl", text=False):
        yield


def write_trace(out):
    for seed, name in enumerate(["one", "two", "three", "broken"]):
        tiny.make_adapter("base", Path("adapters", name), seed)
    tiny.edit_tensors(Path("adapters/broken", WEIGHTS), lambda tensors: {key: 1e30 * tensors[key] for key in tensors})
    with Engine("base", adapters={"one": "adapters/one"}) as engine:
        room = int(2.5 * engine.stats()["adapter_bytes"])
    options = {"kv_cache_tokens": 96, "adapter_dir": "adapters", "adapter_memory": room, "speculative_tokens": 6}
    engine = Engine("base", **options)
    with traced(engine, out / "trace"):
        for animal in ("dog", "cat"):
            engine.generate(f"Zoë 🙂 {tiny.TEXT[:43]} and the {animal}. {tiny.TEXT}", adapter="one", **ONE)
        engine.generate(tiny.TEXT, adapter={"one": 1, "two": 0.5}, cache_salt="mine", prompt_logprobs=True, **ONE)
        engine.generate(" dog" * 8, adapter="three", logit_bias={266: 100}, max_tokens=5)
        engine.generate([tiny.tokens(47, seed) for seed in (1, 2)], adapter="three", **ONE | {"max_tokens": 4})
        engine.chat("Time?", tools=[CLOCK], tool_choice="required", parallel_tool_calls=False)
        engine.generate([Request("Hi", adapter="broken")])
        with engine.generate("Hi", stream=True) as stream:
            next(stream)
        engine.load_adapter("broken", "adapters/two")
        engine.unload_adapter("broken")
        engine.clear_cache()


def write_image_traces(out):
    tiny_vision.Model(Path("tiled"), "idefics3").make_adapter(Path("photos"), target_modules="all-linear")
    engine = Engine("tiled", adapters={"photos": "photos"}, max_image_tiles=1, image_cache_memory=9 * 72 * 4)
    with traced(engine, out / "trace-images"):
        for start, seed in (("", 1), ("", 1), ("Look ", 1), ("", 2), ("See ", 1)):
            engine.generate(f"<s>{start}<image> {tiny.TEXT[:43]}", images=picture(seed), adapter="photos", **ONE)
        engine.clear_cache()
    with Engine("tiled") as engine, engine.trace(out / "trace-tiles.jsonl"):
        engine.generate("<image>", images=picture(1), **ONE)
    tiny_vision.Model(Path("mllama"), "mllama")
    with Engine("mllama", prefix_caching=False) as engine:
        engine.generate("Before the trace", **ONE)
        with engine.trace(max_events=6) as trace:
            engine.generate("Dropped", **ONE)
            engine.generate("<image> and <image>", images=[picture(1), picture(2)], **ONE)
        trace.save(out / "trace-partial.jsonl")


def write_task_trace(out):
    shutil.copytree(FIRST / "base", "decoder")
    tiny_tasks.make_classifier("decoder", Path("mood"))
    with Engine("decoder", adapters={"mood": "mood"}) as engine, engine.trace(out / "trace-tasks.jsonl"):
        engine.classify(tiny.TEXT, adapter="mood")
        engine.generate(tiny.TEXT, **ONE)
        for pooling in ("last", "mean"):
            engine.embed(tiny.TEXT, pooling=pooling)


def write_state_trace(out):
    layers = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    tiny.make_model(Path("recurrent"), "lfm2", **layers)
    with Engine("recurrent") as engine, engine.trace(out / "trace-state.jsonl"):
        for length in (90, 50):
            engine.generate(tiny.tokens(90)[:length], **ONE | {"max_tokens": 2})
        engine.clear_cache()


def write_window_trace(out):
    tiny.make_model(Path("windowed"), "mistral", sliding_window=24)
    with Engine("windowed", kv_cache_tokens=1024) as engine, engine.trace(out / "trace-window.jsonl"):
        for length in (1000, 50):
            engine.generate(tiny.tokens(1000)[:length], **ONE | {"max_tokens": 2})
        engine.clear_cache()


def write_chat(out):
    picture(1, (8, 6)).save("a.png")
    picture(2, (4, 4)).save("b.jpg")
    script = ["/system Be brief.", "/image a.png", "/image b.jpg", '/set json_schema {"const": "Fjord"}', "Tromsø?"]
    script += ["/adapter base", '/set json_schema {"const": "不客气"}', "Thanks 🙂", "/adapter photos"]
    settings = {"max_tokens": 64, "temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 7}
    settings |= {"stop": ["END", "\n"], "ignore_eos": True, "logit_bias": {"9": -1.5}, "cache_salt": "mine"}
    settings |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    script += [*(f"/set {name} {json.dumps(value)}" for name, value in settings.items()), f"/save {out}/chat.json"]
    lorakit("chat", "--model", "tiled", "--adapter", "photos", stdin="\n".join(script))


def write_thoughts(out):
    """A chat and an answer file with reasoning. The template opens a thought, and the bias closes it early."""
    shutil.copytree(FIRST / "base", "thinker")
    Path("thinker/chat_template.jinja").write_text(tiny.TEMPLATE + "<think>")
    flags = "--model", "thinker", "--device", "cpu", "--max-tokens", 40, "--json-schema", '{"const": 7}'
    flags += "--logit-bias", '{"266": 4, "1": 3}', "--frequency-penalty", 1
    lorakit("chat", *flags, stdin=f"3 + 4?\n/save {out}/chat-reasoning.json")
    lorakit("generate", *flags, "--input", "-", "--output", out / "answers-reasoning.jsonl", stdin='"3 + 4?"')


def write_controls(out):
    """Two chats, since some of these settings exclude each other."""
    chats = {
        "choice": {"choice": ["yes", "no"], "n": 2, "add_generation_prompt": True, "chat_template_kwargs": {"a": 1}},
        "regex": {"regex": "[0-9]{3}", "min_tokens": 1, "stop_token_ids": [9], "skip_special_tokens": False},
    }
    chats["regex"]["continue_final_message"] = False
    shutil.copytree(FIRST / "base", "controlled")
    script = []
    for name, settings in chats.items():
        script += [f"/set {setting} {json.dumps(value)}" for setting, value in settings.items()]
        script += ["Well?", f"/save {out}/chat-{name}.json", *(f"/set {setting} default" for setting in settings)]
    lorakit("chat", "--model", "controlled", "--device", "cpu", "--max-tokens", 9, stdin="\n".join(script))


def write_evaluation(out):
    shutil.copytree(FIRST / "base", "scored")
    for step in (20, 40):
        tiny.make_adapter("scored", Path(f"tuned/checkpoint-{step}"), seed=step)
    rows = [{"id": word, "prompt": "The", "chosen": f" {word}", "rejected": " sun"} for word in ("fox", "dog", "Zoë")]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, {"prompt": "The"}]))
    flags = "--device", "cpu", "--metric", "contains", "--max-tokens", 3, "--skip-bad-rows"
    lorakit("eval", "tuned", "--data", "pairs.jsonl", *flags, "--output", out / "evaluation.json")


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that the files name models and adapters by short relative paths
        for write in (
            write_base,
            write_converted,
            write_requests,
            write_trace,
            write_image_traces,
            write_task_trace,
            write_state_trace,
            write_window_trace,
            write_chat,
            write_thoughts,
            write_controls,
            write_evaluation,
        ):
            if not sys.argv[2:] or write.__name__.removeprefix("write_") in sys.argv[2:]:
                write(folder)
