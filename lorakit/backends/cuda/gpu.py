"""All that cannot run without a GPU: FlashInfer, streams, pinned memory and graph capture."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lorakit.backends.cuda.toolchain import import_flashinfer
from lorakit.backends.suspension import without_garbage_collection

_TIMED_RUNS = 5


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
        arrived = self.upload(2**20, lambda pinned: pinned.fill_(7))
        if not arrived.eq(7).all():
            raise RuntimeError("a copy from pinned memory to the GPU arrived changed")

    def current(self) -> AbstractContextManager[Any]:
        """Makes this the thread's current GPU, which FlashInfer's planner asks for its size."""
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def is_usable(self) -> bool:
        """After a kernel has touched memory that is not its own, CUDA refuses all work in the process."""
        # The first try may only collect the harmless error of a kernel that failed to launch.
        return self._takes_work() or self._takes_work()

    def upload(self, nbytes: int, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
        """Only the caller waits for the copy. Steps go on beside it."""
        pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        fill(pinned)
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        # torch hands out memory that work already queued may still be using.
        self._upload_stream.wait_stream(torch.cuda.current_stream(self.device))
        # Leaving the stream restores the current GPU's, and would make a context on another GPU.
        with self.current(), torch.cuda.stream(self._upload_stream):
            buffer.copy_(pinned, non_blocking=True)
        self._upload_stream.synchronize()
        return buffer

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that does to the same tensors what `run` does."""
        graph = torch.cuda.CUDAGraph()
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        # Entering the stream here restores the thread's own after a capture that fails. Inference
        # mode is off because the first capture of a process makes tensors that every later one
        # writes, a training loop's too.
        with torch.cuda.stream(stream), torch.inference_mode(False):
            # A first run compiles kernels and gets cuBLAS's workspace. A capture allows neither.
            with torch.inference_mode():
                run()
            stream.synchronize()
            # In the default mode, another thread's work on the GPU would spoil the capture.
            capturing = torch.cuda.graph(
                graph,
                self._graph_pool,
                stream,
                capture_error_mode="thread_local",
            )
            # A collection can destroy an old graph or event, such as a closed engine's, and CUDA answers that
            # by abandoning the capture under way.
            with without_garbage_collection(), capturing, torch.inference_mode():
                run()
        return graph.replay

    def seconds(self, run: Callable[[], object]) -> float:
        """The best of a few runs, by the GPU's clock."""
        milliseconds = []
        for _ in range(_TIMED_RUNS):
            start = torch.cuda.Event(enable_timing=True)
            stop = torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            stop.record()
            stop.synchronize()
            milliseconds.append(float(start.elapsed_time(stop)))
        return min(milliseconds) / 1000

    def _takes_work(self) -> bool:
        try:
            torch.ones(1, device=self.device).add_(1).item()
        except torch.OutOfMemoryError:
            return True
        except RuntimeError:
            return False
        return True
