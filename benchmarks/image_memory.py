"""The server's peak memory while large images arrive at once. It fails if that passes 4 GB."""

import argparse
import base64
import io
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import psutil
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAP_BYTES = 4 * 10**9
# How many images, their size, their mode and their format.
CASES = {
    "png": (3, (8000, 8000), "RGB", "PNG"),
    "photos": (6, (8064, 6048), "RGB", "JPEG"),
    "small-photos": (24, (4032, 3024), "RGB", "JPEG"),
    "transparent": (6, (8000, 8000), "RGBA", "PNG"),
}


def data_url(seed: int, size: tuple[int, int], mode: str, file_format: str) -> str:
    """A different image for each seed, in a file that is small for its pixels."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 8, len(mode)), np.uint8)
    image = Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)
    file = io.BytesIO()
    image.save(file, file_format)
    return f"data:{Image.MIME[file_format]};base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(address: str, url: str) -> int:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return httpx2.post(f"{address}/v1/chat/completions", json=body, timeout=None).status_code


def wait_until_ready(server: psutil.Popen, address: str) -> None:
    while server.poll() is None:
        try:
            httpx2.get(f"{address}/health").raise_for_status()
            return
        except httpx2.HTTPError:
            time.sleep(0.5)
    sys.exit("The server did not start.")


def measure(server: psutil.Popen, address: str, case: str) -> None:
    count, *kind = CASES[case]
    urls = [data_url(seed, *kind) for seed in range(count)]
    before = peak = server.memory_info().rss
    with ThreadPoolExecutor(count) as clients:
        replies = [clients.submit(ask, address, url) for url in urls]
        while not all(reply.done() for reply in replies):
            peak = max(peak, server.memory_info().rss)
            if peak > CAP_BYTES:
                server.kill()
                sys.exit(f"{case}: the server passed {CAP_BYTES / 1e9:g} GB.")
            time.sleep(0.01)
    statuses = dict(Counter(reply.result() for reply in replies))
    print(f"{case}: {before / 1e9:.2f} GB before, {peak / 1e9:.2f} GB at the peak, statuses {statuses}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["png", "photos"])
    parser.add_argument(
        "--no-tower",
        action="store_true",
        help="Use a context so short that each request is refused once its image is cut. Far quicker.",
    )
    arguments = parser.parse_args()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [str(Path(sys.executable).with_name("lorakit")), "serve", "--model", MODEL, "--port", str(port)]
    if arguments.no_tower:
        command += ["--max-model-len", "256"]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL)
    try:
        address = f"http://127.0.0.1:{port}"
        wait_until_ready(server, address)
        for case in arguments.cases:
            measure(server, address, case)
    finally:
        if server.poll() is None:
            server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
