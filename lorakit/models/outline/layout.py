"""What a model will keep of each sequence."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import torch

from lorakit.backends.protocol import Backend, CacheLayout, CacheShape
from lorakit.base.hub import Repository
from lorakit.lora.base import Target
from lorakit.models import families
from lorakit.models.checkpoint import Checkpoint, StoredModule
from lorakit.models.families.base import SLIDING_ATTENTION, stated_layer_types
from lorakit.models.foreign.cache_sizes import CACHE_NAMES, CacheSize, layout_of_growth
from lorakit.models.packing import Packed, Packer

_NOTHING = Packed(None, 0)


def layout_on_fast_path(repository: Repository, text_config: Any, dtype: torch.dtype) -> CacheLayout:
    """The family's own layers declare it, as they do when they are loaded."""
    packer = _DryPacker(_NoWeights(repository), cast(Backend, _NoBackend(dtype)))
    families.family_of(text_config).build(packer)
    return packer.caches.layout


def layout_on_slow_path(skeleton: Any, dtype: torch.dtype) -> CacheLayout | None:
    """From how transformers' cache grows, on a model that has shapes and no values."""
    try:
        skeleton.to(dtype).eval().set_experts_implementation("batched_mm")  # the others look at values
        return layout_of_growth(_cache_size(skeleton, 2), _cache_size(skeleton, 10), dtype)
    except Exception:  # so do some layers, which each fail in their own way
        return _layout_by_rule(skeleton.config.get_text_config(), dtype)


@torch.no_grad()
def _cache_size(skeleton: Any, tokens: int) -> CacheSize:
    outputs = skeleton(input_ids=torch.ones(1, tokens, dtype=torch.long, device="meta"), use_cache=True)
    return CacheSize.of(next(outputs[name] for name in CACHE_NAMES if name in outputs), tokens)


def _layout_by_rule(config: Any, dtype: torch.dtype) -> CacheLayout | None:
    """As if every layer had ordinary attention. None if the config has no heads."""
    token_bytes: Counter[int] = Counter()  # by window
    try:
        for layer, layer_type in zip(config.per_layer_config, stated_layer_types(config), strict=False):
            head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
            heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
            window = layer.sliding_window if layer_type == SLIDING_ATTENTION else 0
            token_bytes[window] += CacheShape(1, heads, head_size).token_bytes(dtype)
    except AttributeError:
        return None
    return layout_of_growth(CacheSize(0, Counter()), CacheSize(1, token_bytes), dtype)


class _NoWeights(Checkpoint):
    def __init__(self, repository: Repository) -> None:
        self.format = None
        self._label = repository.label
        self._tensors = {}

    def read(self, key: str, *shape: int) -> torch.Tensor:
        return torch.ones(()).expand(shape)


class _NoBackend:
    """It packs nothing, and has nothing to unpack."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("pack_", "unpack_")):
            raise AttributeError(name)
        return lambda *arguments, **options: None


class _DryPacker(Packer):
    def embedding_and_head(self, *arguments: Any, **options: Any) -> tuple[Packed, Packed]:
        return _NOTHING, _NOTHING

    def table(self, *arguments: Any) -> Packed:
        return _NOTHING

    def stack(self, modules: Mapping[str, StoredModule], *arguments: Any, **options: Any) -> Packed:
        for name, module in modules.items():
            self.targets[name] = Target("linear", 0, module.outputs, module.inputs, None)
        return _NOTHING
