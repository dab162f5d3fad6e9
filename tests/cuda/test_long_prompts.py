"""The reference backend on a GPU, where a step's work has to fit in the memory that is kept for it."""

from dataclasses import replace

import attention_cases as cases
import pytest
import torch
from caches import in_both_groups
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lorakit.backends.devices import GPU
from lorakit.backends.torch import batched
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.reference import ReferencePass
from lorakit.base.batch import BLOCK_TOKENS, Batch, BatchSpan, blocks_for


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.nbytes = max([self.nbytes, *(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.parametrize(("has_sinks", "cap"), [(True, 0.0), (False, 50.0), (False, 0.0)])
def test_no_tensor_grows_with_both_a_prompts_rows_and_its_past(has_sinks, cap):
    """A whole step at the end of gpt-oss's context, on tensors without memory."""
    rows, tokens = GPU.batch_tokens, 2**17
    span = BatchSpan(rows, tokens - rows, tuple(range(blocks_for(tokens))))
    slots = torch.empty(1, 2, tokens, 8, 64, dtype=torch.bfloat16, device="meta")
    tensors = [torch.empty(rows, heads, 64, device="meta") for heads in (64, 8, 8)]
    sinks = torch.empty(64, device="meta") if has_sinks else None
    ops = BatchedPass(Batch((0,) * rows, (span,), ()), TorchCache(slots.device, slots))
    with LargestTensor() as largest:
        ops.attend(*tensors, 0, cases.style_of(64, cap=cap), sinks)
    assert largest.nbytes <= GPU.reserved_bytes // 4


@pytest.mark.parametrize(("window", "has_sinks"), [(0, True), (17, False)])
def test_rows_that_attend_in_turns_get_the_same_results(monkeypatch, window, has_sinks):
    monkeypatch.setattr(batched, "_MOST_SCORES", 1500)
    chance = torch.Generator().manual_seed(0)
    spans = [BatchSpan(23, 20, (0, 1, 2)), BatchSpan(19, 25, (3, 4, 5), bidirectional=True), BatchSpan(1, 3, (6,))]
    batch = Batch((0,) * 43, in_both_groups(spans), ())
    slots = torch.randn(1, 2, 7 * BLOCK_TOKENS, 2, 8, generator=chance)
    tensors = [torch.randn(43, heads, 8, generator=chance) for heads in (6, 2, 2)]
    sinks = torch.randn(6, generator=chance) if has_sinks else None
    style = replace(cases.style_of(8, window), looks_ahead=True)
    got, expected = (
        kind(batch, TorchCache(slots.device, slots.clone(), slots.clone())).attend(*tensors, 0, style, sinks)
        for kind in (BatchedPass, ReferencePass)
    )
    torch.testing.assert_close(got, expected)
