"""Reads an adapter's tensors, and accounts for every one of them against the base model."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorakit.errors import AdapterError, describe_damage
from lorakit.kernels.backend import LoraPair
from lorakit.lora.base import Base, Target
from lorakit.lora.config import AdapterConfig

# The optional part is the adapter's name, which a plain `state_dict()` leaves in.
_LORA_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.[^.]+)?\.weight")
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class AdapterWeights:
    sites: Mapping[int, list[LoraPair]]
    digest: bytes  # of everything that decides the answer, and of nothing else


def read_weights(path: Path, config: AdapterConfig, base: Base) -> AdapterWeights:
    with _open(path) as file:
        modules = _match_modules(_shapes(file), config, base)
        tensors = {key: _read_tensor(file, key) for keys in modules.values() for key in keys}
    sites = defaultdict(list)
    digest = hashlib.sha256()
    for module, target in base.targets.items():
        if module in modules:
            down, up = (tensors[key] for key in modules[module])
            pair = LoraPair(down, up, target.first_output, config.scale_of(module))
            sites[target.site].append(pair)
            digest.update(repr((module, pair.scale, len(down), down.dtype, up.dtype)).encode())
            digest.update(down.view(torch.uint8).numpy().data)
            digest.update(up.view(torch.uint8).numpy().data)
    return AdapterWeights(dict(sites), digest.digest())


def check_shapes(path: Path, config: AdapterConfig, base: Base) -> None:
    """Raise what `read_weights` would, as far as the file's header shows it."""
    with _open(path) as file:
        _match_modules(_shapes(file), config, base)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        # Not mapped: a trainer that rewrites a mapped file would kill this process with SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise AdapterError(describe_damage(path, error)) from None
    except AdapterError as error:
        raise AdapterError(f"{path}: {error}") from None


def _shapes(file: Any) -> dict[str, list[int]]:
    return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def _match_modules(shapes: Mapping[str, list[int]], config: AdapterConfig, base: Base) -> dict[str, tuple[str, str]]:
    """The keys of A and B for each module."""
    if not shapes:
        raise AdapterError("it holds no tensors. Was the model wrapped by PEFT when it was saved?")
    halves: dict[str, dict[str, str]] = defaultdict(dict)
    for key in shapes:
        module, half = _parse_key(key, base)
        if halves[module].setdefault(half, key) != key:
            raise AdapterError(f"{key} and {halves[module][half]} are the same weight. Save one adapter alone.")
    for module, keys in halves.items():
        if len(keys) == 1:
            ((half, key),) = keys.items()
            raise AdapterError(f"{key} has no lora_{'B' if half == 'A' else 'A'} beside it. Save it again.")
        _check_pair(keys["A"], keys["B"], shapes, config.rank_of(module), base.targets[module])
    return {module: (keys["A"], keys["B"]) for module, keys in halves.items()}


def _parse_key(key: str, base: Base) -> tuple[str, str]:
    match = _LORA_KEY.fullmatch(key.replace("_orig_mod.", ""))  # which torch.compile inserts
    if match is None or match["module"] not in base.targets:
        raise AdapterError(
            f"the tensor {key} is not supported: it is not lora_A or lora_B of a projection in a layer of "
            f"{base.name}. Is the adapter for another model, or on the embedding or the head?"
        )
    return match["module"], match["half"]


def _check_pair(down: str, up: str, shapes: Mapping[str, list[int]], rank: int, target: Target) -> None:
    for key, expected in ((down, [rank, target.inputs]), (up, [target.outputs, rank])):
        if shapes[key] != expected:
            widths_fit = shapes[down][1:] == [target.inputs] and shapes[up][:1] == [target.outputs]
            question = "Is the config from another run?" if widths_fit else "Is it for another base model?"
            raise AdapterError(
                f"the tensor {key} has shape {shapes[key]}, but rank {rank} on this model needs {expected}. " + question
            )


def _read_tensor(file: Any, key: str) -> torch.Tensor:
    tensor: torch.Tensor = file.get_tensor(key)
    if tensor.dtype not in _FLOAT_TYPES:
        raise AdapterError(f"the tensor {key} is {tensor.dtype}. Save it in float32, float16 or bfloat16.")
    if not tensor.isfinite().all():
        raise AdapterError(f"the tensor {key} holds NaN or infinity. Training diverged: use an earlier checkpoint.")
    return tensor
