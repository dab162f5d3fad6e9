"""What one costly request does to everyone else: the longest wait for /health, and the server's peak memory.

Each case gets a fresh server on loopback. Exits with 1 if /health took over a second, or the memory passed 4 GB.
"""

import argparse
import base64
import http.client
import io
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness.servers import Server, serving
from huggingface_hub import snapshot_download
from PIL import Image

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTEXT = 131_072
MOST_SECONDS = 1.0
MOST_BYTES = 4 * 10**9
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SENTENCE = "The quick brown fox jumps over the lazy dog. "


@dataclass(frozen=True)
class Case:
    path: str
    make_body: Callable[[], dict]
    clients: int = 1
    hangs_up: bool = False
    has_images: bool = False


def chat(*contents: object, **more: object) -> dict:
    messages = [{"role": "user", "content": content} for content in contents]
    return {"messages": messages, "max_tokens": 1, **more}


def with_large_schema() -> dict:
    properties = {f"field_{number}": {"type": "string", "maxLength": 40} for number in range(1500)}  # 73 kB
    return chat("Hello", n=64, max_tokens=200, json_schema={"type": "object", "properties": properties})


def with_image(image: Image.Image, kind: str) -> dict:
    file = io.BytesIO()
    image.save(file, kind)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}])


def with_huge_png() -> dict:
    return with_image(Image.new("RGBA", (8000, 8000), (200, 30, 30, 128)), "png")


def with_phone_photo() -> dict:
    grain = Image.effect_noise((1008, 756), 40).convert("RGB")
    return with_image(grain.resize((8064, 6048)), "jpeg")


def with_echo() -> dict:
    return {"prompt": SENTENCE * 100, "echo": True, "logprobs": 20, "n": 40, "max_tokens": 1}


CASES = {
    "10-MB-prompt": Case(COMPLETIONS, lambda: {"prompt": SENTENCE * 225_000}),
    "schema-hang-ups": Case(CHAT, with_large_schema, clients=6, hangs_up=True),
    "huge-PNGs": Case(CHAT, with_huge_png, clients=3, has_images=True),
    "phone-photos": Case(CHAT, with_phone_photo, clients=6, has_images=True),
    "tokenize-emoji": Case("/tokenize", lambda: {"inputs": "😀" * 10**6}, clients=3),
    "tokenize-text": Case("/tokenize", lambda: {"inputs": SENTENCE * 23_000}, clients=3),
    "echo-logprobs": Case(COMPLETIONS, with_echo),
    "160000-messages": Case(CHAT, lambda: chat(*["a"] * 160_000), clients=3),
    "60000-messages": Case(CHAT, lambda: chat(*["a"] * 60_000), clients=3),
    "60-MB-of-escapes": Case(COMPLETIONS, lambda: {"prompt": "\\" * 30_000_000}, clients=3),
}


class Monitor:
    """Asks /health again and again, and watches the memory of the server with its child processes."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._process = psutil.Process(server.process_id)
        self._stopped = threading.Event()
        self.idle_bytes = self._memory()
        self.peak_bytes = self.idle_bytes
        self.worst_seconds = 0.0
        self._threads = ThreadPoolExecutor(2)
        self._watchers = [self._threads.submit(watch) for watch in (self._watch_health, self._watch_memory)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self._processes())

    def close(self) -> None:
        self._stopped.set()
        self._threads.shutdown()
        for watcher in self._watchers:
            watcher.result()

    def _watch_health(self) -> None:
        while not self._stopped.wait(0.02):
            started = time.perf_counter()
            get(self._server, "/health")
            self.worst_seconds = max(self.worst_seconds, time.perf_counter() - started)

    def _watch_memory(self) -> None:
        while not self._stopped.wait(0.01):
            with suppress(psutil.NoSuchProcess):  # a child that has just ended
                self.peak_bytes = max(self.peak_bytes, self._memory())
            if self.peak_bytes > MOST_BYTES:
                self._process.kill()
                raise MemoryError(f"the server passed {MOST_BYTES:,} bytes")

    def _memory(self) -> int:
        return sum(process.memory_info().rss for process in self._processes())

    def _processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


def connect(server: Server) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=1800))


def get(server: Server, path: str) -> str:
    with connect(server) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return response.read().decode()


def send(server: Server, case: Case, body: bytes) -> str:
    """Gives the status. The reply is not parsed, since that would keep this process's monitor waiting."""
    with connect(server) as connection:
        connection.request("POST", case.path, body, {"Content-Type": "application/json"})
        if case.hangs_up:
            time.sleep(0.3)
            return "left"
        response = connection.getresponse()
        while response.read(2**16):
            pass
        return str(response.status)


def measure(name: str, model: Path, work: Path) -> bool:
    """Prints the case's line, and says whether it kept within the bounds."""
    case = CASES[name]
    body = json.dumps(case.make_body()).encode()
    command = [str(Path(sys.executable).with_name("lorakit")), "serve", "--model", str(model), "--device", "cpu"]
    with serving(command, work, {}) as server, closing(Monitor(server)) as monitor:
        cpu_before = monitor.cpu_seconds()
        started = time.perf_counter()
        with ThreadPoolExecutor(case.clients) as pool:
            statuses = Counter(pool.map(lambda _: send(server, case, body), range(case.clients)))
        while "lorakit_http_in_flight 0.0" not in get(server, "/metrics"):
            time.sleep(0.05)
        server.post(COMPLETIONS, {"prompt": "Hello", "max_tokens": 1})  # waits behind whatever is left of the case
        seconds = time.perf_counter() - started
        cpu_seconds = monitor.cpu_seconds() - cpu_before
    replies = ", ".join(f"{count} x {status}" for status, count in statuses.items())
    added_bytes = monitor.peak_bytes - monitor.idle_bytes
    print(
        f"{name:18}{monitor.worst_seconds:10.2f}{monitor.peak_bytes / 1e6:9.0f}{added_bytes / 1e6:10.0f}"
        f"{seconds:9.1f}{cpu_seconds:8.1f}  {replies}",
        flush=True,
    )
    return monitor.worst_seconds <= MOST_SECONDS


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).absolute()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def with_long_context(model: Path, copy: Path) -> Path:
    """The longer the context, the more text a server must take in before it knows that a prompt cannot fit."""
    copy.mkdir()
    for file in model.iterdir():
        if file.name != "config.json":
            (copy / file.name).symlink_to(file)
    config = json.loads((model / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--vision-model", default=VISION_MODEL, help="for the cases with images")
    arguments = parser.parse_args()

    print(f"{'case':18}{'/health s':>10}{'peak MB':>9}{'added MB':>10}{'total s':>9}{'CPU s':>8}  replies")
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        text_model = with_long_context(folder_of(arguments.model), work / "model")
        for name in arguments.only:
            model = folder_of(arguments.vision_model) if CASES[name].has_images else text_model
            passed.append(measure(name, model, work))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
