"""Tinker saves LoRA on experts as 3-D tensors, with the experts first. This gives each expert a module of its own.

The matrix on the side of the residual stream is shared by all the experts, and saved once.
"""

import re
from collections.abc import Iterable

from lorakit.base.errors import AdapterError
from lorakit.lora.experts.names import CURRENT_LEAVES
from lorakit.lora.files import MAX_WEIGHTS_BYTES, Tensors

_KEY = re.compile(r"(?P<holder>.+\.mlp\.experts)\.(?P<leaf>w[123])\.(?P<ending>lora_[AB]\.weight)")
_MOST_TENSORS = 2**18


def has_stacks(keys: Iterable[str]) -> bool:
    return any(map(_KEY.fullmatch, keys))


def peft_tensors(tensors: Tensors) -> Tensors:
    matches = {key: match for key in tensors if (match := _KEY.fullmatch(key))}
    experts = _count_experts({key: tensors[key] for key in matches})
    result = {key: tensor for key, tensor in tensors.items() if key not in matches}
    for key, match in matches.items():
        for expert, matrix in enumerate(tensors[key].expand(experts, -1, -1)):
            own_key = f"{match['holder']}.{expert}.{CURRENT_LEAVES[match['leaf']]}.{match['ending']}"
            if own_key in result:
                raise AdapterError(f"{own_key} and {key} are of the same expert. Save one adapter alone.")
            result[own_key] = matrix
    return result


def _count_experts(stacks: Tensors) -> int:
    for key, stack in stacks.items():
        if stack.ndim != 3 or stack.numel() == 0:
            raise AdapterError(f"the tensor {key} has shape {list(stack.shape)}, and is not a matrix for each expert.")
    counts = {len(stack) for stack in stacks.values()} - {1}
    if len(counts) != 1:
        raise AdapterError("its tensors on experts do not agree on how many experts there are.")
    experts = counts.pop()
    bytes_for_each = sum(stack[0].nbytes for stack in stacks.values())
    if experts * len(stacks) > _MOST_TENSORS or experts * bytes_for_each > MAX_WEIGHTS_BYTES:
        raise AdapterError("its LoRA on experts is too large, once each expert has its own. Is it an adapter?")
    return experts
