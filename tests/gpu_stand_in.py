"""A stand-in for `Gpu`, so that the rest of the CUDA backend runs on a CPU.

Attention is computed in plain torch from the plan that FlashInfer would get, which tests the plan and says nothing
of FlashInfer. A graph is a recording of operations with the very tensors and numbers that they had, so whatever a
real capture would freeze is frozen here too.
"""

import contextlib
import math
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

TABLE = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")


def attend(q, keys, values, table, out, lse, *, causal, window_left, sm_scale, logits_soft_cap):
    """As FlashInfer documents it: a request's rows are its last tokens, and sums of exponentials are in base 2."""
    row_starts, page_starts, pages, last_page_tokens = table
    row_starts, page_starts, last_page_tokens = row_starts.tolist(), page_starts.tolist(), last_page_tokens.tolist()
    assert row_starts[-1] == len(q)
    for (start, stop), (first, end), last in zip(
        pairwise(row_starts), pairwise(page_starts), last_page_tokens, strict=True
    ):
        assert first < end
        assert 1 <= last <= keys.shape[1]
        if start == stop:
            continue
        length, group = (end - first - 1) * keys.shape[1] + last, q.shape[1] // keys.shape[2]
        own_keys, own_values = (
            each[pages[first:end]].flatten(0, 1)[:length].float().repeat_interleave(group, 1) for each in (keys, values)
        )
        scores = torch.einsum("rhd,thd->rht", q[start:stop].float(), own_keys) * sm_scale
        if logits_soft_cap:
            scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
        back = (torch.arange(length - (stop - start), length)[:, None] - torch.arange(length))[:, None]
        scores = scores.masked_fill((back < 0) & causal | (back > window_left) & (window_left >= 0), -torch.inf)
        out[start:stop] = torch.einsum("rht,thd->rhd", scores.softmax(2), own_values)
        if lse is not None:
            lse[start:stop] = scores.logsumexp(2) / math.log(2)


def merge(v, s, v_other, s_other, mask):
    share = torch.sigmoid((s_other - s) * math.log(2))[..., None]
    v.copy_(torch.where(mask[:, None, None], v * (1 - share) + v_other * share, v))
    s.copy_(torch.where(mask[:, None], torch.logaddexp2(s, s_other), s))


class Planned:
    def __init__(self, gpu, *, use_cuda_graph, **options):
        self._gpu = gpu
        self._buffers = [options[f"{name}_buf"] for name in TABLE] if use_cuda_graph else None

    def plan(self, **plan):
        self._table = [plan[name] for name in TABLE]
        assert {each.dtype for each in self._table} == {torch.int32}
        assert plan["paged_kv_indices"].min() >= 0
        assert plan["head_dim_qk"] in (64, 128, 256, 512)
        if self._buffers:
            for name, buffer in zip(TABLE, self._buffers, strict=True):
                assert name == "paged_kv_indices" or len(buffer) == len(plan[name])
                buffer[: len(plan[name])] = plan[name]
            self._table = self._buffers
        self._settings = {name: plan[name] for name in ("causal", "window_left", "sm_scale", "logits_soft_cap")}
        self._gpu.plans += 1

    def run(self, *, q, paged_kv_cache, out, return_lse=False):
        lse = torch.empty(q.shape[:2]) if return_lse else None
        self._gpu.kernel(attend, q, *paged_kv_cache, self._table, out, lse, **self._settings)
        return (out, lse) if return_lse else out


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        call = partial(operation, *arguments, **options or {})
        result = call()
        if _needs_the_host(operation, arguments, result):
            raise RuntimeError(f"{operation} crosses between the host and the GPU, which a capture forbids")
        self._steps.append(partial(_repeat, call, result))
        return result


def _needs_the_host(operation, arguments, result):
    name = operation.overloadpacket.__name__
    if name.startswith("lift_fresh") or not isinstance(result, torch.Tensor | list | tuple):
        return True
    # The host waits for the size of any result that depends on the data. For an index, only a mask's does.
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return torch.Tag.dynamic_output_shape in operation.tags


def _repeat(call, result):
    for first, again in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        if again.data_ptr() != first.data_ptr():
            first.copy_(again)


class StandInGpu:
    multiprocessors = 1
    current = contextlib.nullcontext

    def __init__(self, device):
        self.device = device
        self.flashinfer = SimpleNamespace(
            BatchPrefillWithPagedKVCacheWrapper=partial(Planned, self), merge_state_in_place=partial(self.kernel, merge)
        )
        self.captures = self.replays = self.plans = 0
        self._recording = None

    def kernel(self, function, *arguments, **options):
        if self._recording is None:
            return function(*arguments, **options)
        return self._recording.append(partial(function, *arguments, **options))

    def synchronize(self):
        pass

    def is_usable(self):
        return True

    def upload(self, nbytes, fill):
        fill(buffer := torch.full((nbytes,), 255, dtype=torch.uint8))  # NaN, wherever nothing is written
        return buffer

    def capture(self, run):
        # The first run of a real capture only makes what is made once, so its kernels can be left out.
        self._record(run, contextlib.nullcontext)
        steps = self._record(run, _Recorder)
        self.captures += 1

        def replay():
            self.replays += 1
            for step in steps:
                step()

        return replay

    def seconds(self, run):
        """Each run seems faster than the last, and cascade is timed second, so it always pays."""
        run()
        return 0.5**self.replays

    def _record(self, run, mode):
        self._recording = steps = []
        launcher = KernelInterface.__getitem__

        def recording_launcher(kernel, grid):
            return partial(self.kernel, launcher(kernel, grid))

        try:
            with mock.patch.object(KernelInterface, "__getitem__", recording_launcher), mode(steps):
                run()
        finally:
            self._recording = None
        return steps
