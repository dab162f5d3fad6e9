"""All that cannot run without a card: FlashInfer, streams, pinned memory and graph capture."""

import importlib
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_TIMED_RUNS = 5


def import_flashinfer() -> Any:
    # It then builds its kernels with nvcc, and never fetches one.
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    flashinfer = importlib.import_module("flashinfer")
    # It starts ninja by name, which fails in an environment that was never activated, such as a notebook's.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), importlib.import_module("ninja").BIN_DIR])
    return flashinfer


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.flashinfer = import_flashinfer()
        self.device = device
        self.multiprocessors: int = torch.cuda.get_device_properties(device).multi_processor_count
        self._upload_stream = torch.cuda.Stream(device)
        self._capture_stream = torch.cuda.Stream(device)
        # Graphs never run at the same time, so they share the memory for their activations.
        self._graph_pool = torch.cuda.graph_pool_handle()
        # Adapters are loaded before the self-check, and its two sides would share a wrong copy.
        if not self.upload(2**20, lambda pinned: pinned.fill_(7)).eq(7).all():
            raise RuntimeError("a copy from pinned memory to the card arrived changed")

    def current(self) -> AbstractContextManager[Any]:
        """FlashInfer's planner asks the thread's current card for its size."""
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def upload(self, nbytes: int, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
        """Only the caller waits for the copy. Steps go on beside it."""
        pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        fill(pinned)
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        # torch hands out memory that work already queued may still be using.
        self._upload_stream.wait_stream(torch.cuda.current_stream(self.device))
        # Leaving the stream restores that of the thread's current card, which would make a context there.
        with self.current(), torch.cuda.stream(self._upload_stream):
            buffer.copy_(pinned, non_blocking=True)
        self._upload_stream.synchronize()
        return buffer

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that does to the same tensors what `run` does."""
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        # This also restores the thread's stream after a capture that fails. Outside inference mode, because the first
        # capture of a process makes tensors that every later one writes, a training loop's too.
        with torch.cuda.stream(stream), torch.inference_mode(False):
            # Kernels compile, and cuBLAS takes its workspace for the stream, on a first run. A capture allows neither.
            with torch.inference_mode():
                run()
            stream.synchronize()
            # In the default mode, another thread's work on the card would spoil the capture.
            capturing = torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local")
            with capturing, torch.inference_mode():
                run()
        return graph.replay

    def seconds(self, run: Callable[[], object]) -> float:
        """The best of a few runs, by the card's clock."""
        times = []
        for _ in range(_TIMED_RUNS):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            stop.record()
            stop.synchronize()
            times.append(float(start.elapsed_time(stop)) / 1000)
        return min(times)
