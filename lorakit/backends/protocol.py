"""What a model and an engine need of a backend. Each keeps weights and activations in a form of its own.

A *site* is the number of a place that an adapter can change: a projection, an embedding or a norm.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from lorakit.backends.devices import DeviceProfile
from lorakit.backends.narrow import Weights
from lorakit.backends.recurrence import Recurrence
from lorakit.backends.sampling.plan import Sampled, SamplingPlan
from lorakit.base.batch import Batch, Terms
from lorakit.base.errors import OptionError

Matrix: TypeAlias = Any
Norm: TypeAlias = Any
Attention: TypeAlias = Any
Activation: TypeAlias = Any
ActivationName: TypeAlias = Literal["silu", "gelu_tanh", "sigmoid"]
EncoderActivationName: TypeAlias = Literal["gelu_tanh", "quick_gelu"]
Sinks: TypeAlias = Any
ImageMemory: TypeAlias = Any
Experts: TypeAlias = Any
PackedRecurrence: TypeAlias = Any
Rows: TypeAlias = Any  # an activation, [rows, width]
Logits: TypeAlias = Any  # [logit rows, vocabulary], wherever the backend samples. A list of rows can index it
Floats: TypeAlias = NDArray[np.float32]


class BackendUnavailableError(OptionError):
    """A backend cannot run here, where the reference backend may.

    Its message is a clause that says why.
    """


@dataclass(frozen=True)
class LoraPair:
    """Adds scale * x @ down.T @ up.T to a projection's outputs, from `first_output` on."""

    down: torch.Tensor  # [rank, inputs], or for an embedding [tokens, rank]
    up: torch.Tensor  # [outputs, rank]
    first_output: int
    scale: float


@dataclass(frozen=True)
class Replacement:
    """Rows that stand in for the base's, or that extend them: outputs of a projection, or tokens."""

    indices: torch.Tensor  # ascending
    rows: torch.Tensor  # [indices, inputs]
    bias: torch.Tensor | None = None


@dataclass
class Update:
    """What an adapter does at one site, in this order.

    A batch pays only for the parts that it has.
    """

    replacement: Replacement | None = None
    pairs: list[LoraPair] = field(default_factory=list)  # in the order of their outputs
    gain_and_shift: tuple[torch.Tensor, torch.Tensor] | None = None  # output * gain + shift
    norm: torch.Tensor | None = None  # at a norm, the weight to use instead


@dataclass(frozen=True, eq=False)
class AttentionStyle:
    """What a kind of layer does in attention."""

    frequencies: torch.Tensor  # one for each pair of a head's elements that RoPE turns
    long_frequencies: torch.Tensor  # for spans with `long_rope`
    amplitude: float
    scale: float
    window: int = 0  # how many tokens a query sees, its own included, or 0 for all
    cap: float = 0.0  # scores become cap * tanh(score / cap), unless it is 0
    # With M-RoPE, the lengths of the runs of pairs that each position turns in turn.
    sections: tuple[int, ...] = ()
    interleaved: bool = False  # then the positions take turns pair by pair, as far as their sections last
    looks_ahead: bool = False  # whether it honours a span's `bidirectional`
    # A query is multiplied by 1 + query_growth * log(1 + position // growth_length).
    query_growth: float = 0.0
    growth_length: int = 1

    @property
    def axes(self) -> list[int]:
        """For each pair, which of a span's three `rotary` positions turns it."""
        if self.interleaved:
            pairs = range(len(self.frequencies))
            return [pair % 3 if pair < 3 * self.sections[pair % 3] else 0 for pair in pairs]
        runs = self.sections or (len(self.frequencies),)
        return [index % 3 for index, length in enumerate(runs) for _ in range(length)]


@dataclass(frozen=True, eq=False)
class ExpertsStyle:
    """How a mixture chooses a row's experts, weights them, and activates them."""

    active: int  # how many experts a row takes: those with the best scores, and of equals the first
    activation: ActivationName
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # from the router's logits to scores
    normalizes: bool = True  # whether the chosen scores are divided by their sum
    choice_bias: torch.Tensor | None = None  # [experts], added to the scores only in order to choose
    scales: torch.Tensor | None = None  # [experts], on each one's weight
    is_interleaved: bool = False  # an expert's gates and ups alternate, instead of being two halves
    # (limit, alpha), in the place of `activation`: with gate at most limit, and up within it on both sides,
    # gate * sigmoid(alpha * gate) * (up + 1).
    clamp: tuple[float, float] | None = None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int

    def token_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.heads * self.head_size * dtype.itemsize


@dataclass(frozen=True)
class StateShape:
    """What the recurrent layers remember of one sequence, in float32, however long it is."""

    layers: int
    floats: int  # in each layer

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.floats * torch.float32.itemsize


@dataclass(frozen=True)
class CacheLayout:
    """All that a model keeps of a sequence. Each group of layers has a memory of its own."""

    full: CacheShape | None = None  # the layers that attend to every earlier token
    windowed: CacheShape | None = None  # those that attend only to the last `window` tokens
    window: int = 0
    state: StateShape | None = None


@dataclass(frozen=True)
class CacheSizes:
    """How much of each memory of a `CacheLayout` to allocate."""

    blocks: int
    window_blocks: int = 0
    state_slots: int = 0


class PackedAdapter(Protocol):
    @property
    def nbytes(self) -> int: ...


class Cache(Protocol):
    def discard(self) -> None:
        """Give the memory back where that is possible. No block may be in use."""


class Pass(Protocol):
    """The operations of one forward pass over one batch.

    A backend may put the work off until `read`.
    """

    def embed(self, table: Matrix, token_ids: Sequence[int], site: int) -> Rows: ...

    def overwrite(self, rows: Rows, first_row: int, values: torch.Tensor) -> None:
        """Put contiguous float32 values in the place of some rows."""

    def linear(self, rows: Rows, matrix: Matrix, site: int) -> Rows:
        """The projection, with each row's updates of `site`.

        Columns that only another row's adapter adds are junk.
        """

    def add_norm(self, hidden: Rows, update: Rows | None, scale: float, norm: Norm, site: int) -> Rows:
        """Add scale * update to `hidden` in place, and give the RMS norm of the sum."""

    def normalize(self, rows: Rows, norm: Norm, site: int, first_head: int, heads: int) -> None:
        """RMS norm in place, on each of these runs of the norm's width."""

    def rescale(self, rows: Rows, scale: float, cap: float) -> None:
        """Multiply in place, and then apply the soft cap unless it is 0."""

    def scale_rows(self, rows: Rows, factors: Sequence[float]) -> None:
        """Multiply each row in place. A factor of 0 clears its row, whatever that holds."""

    def attention(self, rows: Rows, layer: int, style: Attention, sinks: Sinks | None = None) -> Rows:
        """[rows, (heads + 2 * kv heads) * head size] to [rows, heads * head size].

        Writes to the cache. The style's window picks the group of layers, and `layer` counts within it.
        """

    def shared_attention(self, queries: Rows, indices: Sequence[int], layer: int, style: Attention) -> Rows:
        """Reads what `attention` has written for `layer`, and writes nothing.

        The queries are those of the batch's rows at `indices`.
        """

    def cross_attention(self, rows: Rows, layer: int, scale: float) -> Rows:
        """Queries attend to their span's `image`. The rows of a span without one are junk."""

    def recur(self, rows: Rows, layer: int, recurrence: PackedRecurrence) -> Rows:
        """A recurrent layer, between its projections. Reads and writes the slots of each span's `state`."""

    def gated_activation(self, rows: Rows, activation: Activation) -> Rows:
        """The activation of the first half of each row, times the second half."""

    def experts(
        self,
        rows: Rows,
        logits: Rows,
        experts: Experts,
        first_site: int,
        shared: Rows | None,
        shared_gate: Rows | None,
    ) -> Rows:
        """The weighted sum of the experts that each row's `logits` choose.

        Expert e has the sites first_site + 2 * e, for its gate and up, and the next, for its down.
        `shared` is added to the sum, times the sigmoid of the one column of `shared_gate` if that is given.
        """

    def add(self, rows: Rows, other: Rows, scale: float) -> None:
        """Add scale * other in place."""

    def gate(self, rows: Rows, gates: Rows, activation: Activation) -> None:
        """Multiply in place by the activation of `gates`. If those are fewer, each covers a run of neighbours."""

    def columns(self, rows: Rows, ranges: Sequence[tuple[int, int]]) -> Rows:
        """A copy of these runs of columns, side by side. Each is a first column and a count."""

    def select(self, rows: Rows, indices: Sequence[int]) -> Rows: ...

    def read(self, rows: Rows) -> Floats: ...


class Network(Protocol):
    """A model's layers, as a backend runs them."""

    cache_layout: CacheLayout

    def logits(self, ops: Any, batch: Batch) -> Rows:
        """Queues the whole forward pass on `ops`, which is the backend's `Pass` for this batch."""

    def logits_and_hidden(self, ops: Any, batch: Batch) -> tuple[Rows, Rows]:
        """The same for a batch that has `hidden_rows`, with their states after the final norm."""


class Executor(Protocol):
    """A network that has been started on a backend, with its KV cache."""

    @property
    def cache(self) -> Cache: ...

    @property
    def wants_prefixes_together(self) -> bool:
        """Whether an adapter's spans should be in the order of their blocks."""

    def forward(self, batch: Batch) -> Logits:
        """Writes every row's keys and values to the cache."""

    def forward_with_hidden(self, batch: Batch) -> tuple[Logits, Floats]:
        """The same for a batch that has `hidden_rows`, whose states come to the host."""


@runtime_checkable
class Quantizing(Protocol):
    """A backend that can also hold a matrix as integers."""

    default_bits: int | None  # what a model's matrices are rounded to unasked, if anything

    def pack_rounded(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None, bits: int) -> Matrix:
        """As `pack_matrix`, in 8 or 12 bits for each weight. The result has `nbytes`."""


class EncoderPass(Pass, Protocol):
    """A pass over the patches of one tile."""

    def bidirectional_attention(self, rows: Rows, scale: float) -> Rows:
        """As `attention`, without RoPE, and each row sees all the others."""

    def activate(self, rows: Rows, activation: Activation) -> None:
        """In place."""


@runtime_checkable
class Encoding(Protocol):
    """A backend that can run whole layers of a vision tower. On any other, it only projects for torch."""

    def pack_layer_norm(self, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> Norm:
        """For `add_norm`, in the place of an RMS norm."""

    def pack_activation(self, name: ActivationName | EncoderActivationName) -> Activation: ...

    def begin_encoder(self, inputs: torch.Tensor, terms: Terms, shape: CacheShape) -> tuple[EncoderPass, Rows]:
        """A pass whose attention has this shape, and `inputs` as its rows."""


class Backend(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    profile: DeviceProfile

    def free_memory(self) -> int:
        """In bytes, of the memory that holds the weights and the caches."""

    def token_bytes(self, shape: CacheShape) -> int:
        """What one token takes in one group of layers of the KV cache."""

    def start(self, network: Network, sizes: CacheSizes, max_rows: int) -> Executor:
        """Allocates the cache, and prepares for steps of up to `max_rows`.

        May raise BackendUnavailableError.
        """

    def sample(self, logits: Logits, plan: SamplingPlan) -> list[Sampled]:
        """One result for each request of the plan. A request that fails does so alone."""

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        """Stack [outputs, inputs] parts along their outputs."""

    def pack_narrow(self, parts: Sequence[Weights], bias: torch.Tensor | None = None) -> Matrix:
        """As `pack_matrix`, where at least one part is quantised and stays so.

        The parts may differ in everything but their inputs: kind, bits, groups and act-order, and
        some may be whole. The result has `nbytes`, and is never an embedding table. An adapter
        reads the inputs in the model's own order. `unpack_matrix` gives each part's `rows`.
        """

    def unpack_matrix(self, matrix: Matrix, first: int, count: int) -> torch.Tensor:
        """Some of its rows, in float32 on the CPU."""

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> Norm: ...

    def pack_attention(self, style: AttentionStyle) -> Attention: ...

    def pack_activation(self, name: ActivationName) -> Activation: ...

    def pack_recurrence(self, recurrence: Recurrence) -> PackedRecurrence: ...

    def pack_experts(self, matrices: Sequence[tuple[Matrix, Matrix]], style: ExpertsStyle) -> Experts:
        """From each expert's packed gate and up, and its packed down. Those stay usable, as for `unpack_matrix`."""

    def pack_sinks(self, scores: torch.Tensor) -> Sinks:
        """For each query head, a score that takes its share of the softmax and has no value."""

    def pack_adapter(self, updates: Mapping[int, Update]) -> PackedAdapter: ...

    def allocate_cache(self, layout: CacheLayout, sizes: CacheSizes) -> Cache: ...

    def begin(self, batch: Batch, cache: Any) -> Pass: ...

    def project(self, inputs: torch.Tensor, matrix: Matrix, terms: Terms, site: int) -> torch.Tensor:
        """One projection of [rows, inputs] outside a pass, for a vision tower. Gives float32."""

    def vectors_at(self, adapter: Any, site: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """An adapter's norm weight and its shift at a site, for a tower's modules that stay in torch."""

    def pack_image_memory(
        self,
        shape: CacheShape,
        tokens: int,
        layers: Iterable[torch.Tensor],
    ) -> ImageMemory:
        """For cross-attention, from each layer's float32 [tokens, keys and then values]."""
