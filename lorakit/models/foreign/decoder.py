"""A transformers model behind the interface of lorakit's decoder."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from lorakit.backends.protocol import AttentionStyle, CacheSizes
from lorakit.backends.torch.operations import TorchPass, TorchRows
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan
from lorakit.base.errors import Detail, ModelError, first_line
from lorakit.models.caches import SequenceCaches
from lorakit.models.families import layer_types
from lorakit.models.families.base import SLIDING_ATTENTION
from lorakit.models.foreign.hooks import PassState, attach_hooks
from lorakit.models.formats.in_transformers import weight_bytes_of
from lorakit.models.rope import FULL_ATTENTION, NO_ROPE

_ATTENTION_NAME = "lorakit_paged"
_PROBE = tuple(range(3, 16))  # token ids
_PROBE_TAIL = 4  # how many of them go in a second chunk, beside another sequence


class ForeignDecoder:
    """Refuses a model whose answer changes when its rows are chunked and mixed with others."""

    def __init__(self, model: Any, backend: ReferenceBackend) -> None:
        self.backend = backend
        self.weight_bytes = weight_bytes_of(model)
        self._model = model.requires_grad_(False).eval().to(backend.device)
        self._state = PassState(_windows(model.config))
        try:
            expected = self._own_probe_logits()
            self._take_over()
            self._check_probe(expected)
        except ModelError:
            raise
        except Exception as error:
            cause = Detail(first_line(error))
            raise ModelError("its layers do not run on a paged KV cache (", cause, ").") from error

    def logits(self, ops: TorchPass, batch: Batch) -> TorchRows:
        logits, _ = self._forward(ops, batch)
        return logits

    def logits_and_hidden(self, ops: TorchPass, batch: Batch) -> tuple[TorchRows, TorchRows]:
        logits, hidden_states = self._forward(ops, batch)
        last = TorchRows(hidden_states[-1][0].float(), ops.terms)
        return logits, ops.select(last, batch.hidden_rows)

    def _forward(self, ops: TorchPass, batch: Batch) -> tuple[TorchRows, Any]:
        """The logits, and each layer's hidden states if the batch wants any."""
        logit_rows = list(batch.logit_rows) or [0]  # the model must compute one at least
        outputs = self._run(batch.token_ids, ops.positions, logit_rows, ops, bool(batch.hidden_rows))
        terms = [ops.terms[row] for row in batch.logit_rows]
        return TorchRows(outputs.logits[0, : len(terms)].float(), terms), outputs.hidden_states

    @torch.no_grad()
    def _run(
        self,
        token_ids: tuple[int, ...],
        positions: torch.Tensor,
        logit_rows: list[int],
        ops: TorchPass | None,
        with_hidden_states: bool = False,
    ) -> Any:
        device = self.backend.device
        self._state.ops = ops
        self._state.logit_rows = logit_rows
        self._state.key_shapes = []
        try:
            return self._model(
                input_ids=torch.tensor([token_ids], device=device),
                position_ids=positions[None],
                logits_to_keep=torch.tensor(logit_rows, device=device),
                use_cache=False,
                output_hidden_states=with_hidden_states,
                lorakit_state=self._state,
            )
        finally:
            self._state.ops = None  # it holds the batch's adapters

    @torch.no_grad()
    def _own_probe_logits(self) -> torch.Tensor:
        token_ids = torch.tensor([_PROBE], device=self.backend.device)
        logits: torch.Tensor = self._model(input_ids=token_ids, use_cache=False).logits
        return logits[0, -_PROBE_TAIL:].float().cpu()

    def _take_over(self) -> None:
        """Install our attention and our hooks, and learn the shape of the cache from a dry run."""
        AttentionInterface.register(_ATTENTION_NAME, _paged_attention)
        self._model.set_attn_implementation(_ATTENTION_NAME)
        positions = torch.arange(len(_PROBE), device=self.backend.device)
        dry_run = partial(self._run, _PROBE, positions, [0, 1], None)
        self.modules = attach_hooks(self._model, self._state, dry_run, len(_PROBE))
        shapes = self._state.key_shapes
        if len(shapes) != len(self._state.windows) or len(set(shapes)) != 1:
            raise ModelError(
                "not every layer has ordinary attention through transformers' attention interface.",
            )
        caches = SequenceCaches()
        for shape, window in zip(shapes, self._state.windows, strict=True):
            caches.add_attention(*shape, window)
        self.cache_layout = caches.layout

    def _check_probe(self, expected: torch.Tensor) -> None:
        cache = self.backend.allocate_cache(self.cache_layout, CacheSizes(2, window_blocks=2))
        cut = len(_PROBE) - _PROBE_TAIL
        first = Batch(_PROBE[:cut], spans=(BatchSpan(cut, 0, blocks=(0,), window_blocks=(0,)),), logit_rows=())
        self.logits(self.backend.begin(first, cache), first)

        neighbour = (1, 2)
        second = Batch(
            neighbour + _PROBE[cut:],
            spans=(
                BatchSpan(len(neighbour), 0, blocks=(1,), window_blocks=(1,)),
                BatchSpan(_PROBE_TAIL, cut, blocks=(0,), window_blocks=(0,)),
            ),
            logit_rows=tuple(range(len(neighbour), len(neighbour) + _PROBE_TAIL)),
        )
        got = self.logits(self.backend.begin(second, cache), second).values.cpu()
        tolerance = 1e-3 if self.backend.dtype == torch.float32 else 0.1
        if not (got - expected).norm() <= tolerance * expected.norm():  # a NaN fails too
            raise ModelError(
                "its answer changes on a paged KV cache, so its attention is not ordinary.",
            )


def _windows(config: Any) -> list[int]:
    """For each layer, the size of its sliding window, or 0."""
    types = layer_types(config)
    unknown = set(types) - {FULL_ATTENTION, SLIDING_ATTENTION}
    if unknown:
        raise ModelError(f"it has {min(unknown)} layers, which a paged KV cache cannot serve.")
    return [config.sliding_window if each == SLIDING_ATTENTION else 0 for each in types]


def _paged_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, rows, head size], and gives [1, rows, heads, head size]."""
    state: PassState = options["lorakit_state"]
    if options.get("s_aux") is not None or value.shape != key.shape:
        raise ModelError(
            "it has attention sinks, or values unlike its keys, which are not supported.",
        )
    layer = len(state.key_shapes)
    _, kv_heads, _, head_size = key.shape
    state.key_shapes.append((kv_heads, head_size))
    if state.ops is None:  # the dry run wants only the shapes
        return query.transpose(1, 2).contiguous(), None
    style = AttentionStyle(
        *NO_ROPE,  # the model's layers have turned the queries and keys already
        scale=options.get("scaling") or head_size**-0.5,
        window=state.windows[layer],
        cap=options.get("softcap") or 0.0,
    )
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    cache_layer = sum(bool(window) == bool(style.window) for window in state.windows[:layer])
    return state.ops.attend(queries, keys, values, cache_layer, style)[None].contiguous(), None
