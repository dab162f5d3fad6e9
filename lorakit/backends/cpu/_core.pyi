import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS: int
HAS_FAST_INTEGERS: bool

def available_levels() -> list[str]: ...
def emulated_levels() -> list[str]: ...

class CacheFormat(enum.Enum):
    float32 = 0
    int16 = 1

class Activation(enum.Enum):
    silu = 0
    gelu_tanh = 1
    quick_gelu = 2
    sigmoid = 3

class NarrowFormat(enum.Enum):
    codebook = 4
    affine4 = 5
    affine8 = 6
    float8 = 7

class HalfType(enum.Enum):
    none = 0
    bfloat16 = 1
    float16 = 2

# The format, the inputs, the size of a group, the codebook, the order and what weights are rounded to.
_Scheme: TypeAlias = tuple[NarrowFormat, int, int, Sequence[float], Sequence[int], HalfType]
_NarrowPart: TypeAlias = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]  # codes, scales, zeros

class Arena:
    def __init__(self, chunk_bytes: int) -> None: ...

class Matrix:
    def __init__(
        self, arena: Arena, parts: Sequence[NDArray[Any]], bias: Sequence[float], bits: int | None = None
    ) -> None: ...
    @staticmethod
    def narrow(
        arena: Arena, scheme: _Scheme, parts: Sequence[_NarrowPart], bias: Sequence[float], exact: bool
    ) -> Matrix: ...
    @staticmethod
    def stack(parts: Sequence[Matrix]) -> Matrix: ...
    @property
    def nbytes(self) -> int: ...
    def unpack(self, first: int, count: int) -> NDArray[np.float32]: ...

_Floats: TypeAlias = Sequence[float]
_Pair: TypeAlias = tuple[NDArray[Any], NDArray[Any], int, float]  # down, up, first output, scale
_Replacement: TypeAlias = tuple[Sequence[int], NDArray[Any], _Floats]  # indices, rows, bias
_Update: TypeAlias = tuple[int, Sequence[_Pair], _Replacement | None, _Floats, _Floats, _Floats]
_View: TypeAlias = tuple[Cache, int, int]
_Span: TypeAlias = tuple[
    int, int, Sequence[int], Sequence[tuple[Adapter, float]], bool, Sequence[int], _View | None, Sequence[int], bool
]

class Adapter:
    def __init__(self, sites: Sequence[_Update]) -> None: ...
    def vectors_at(self, site: int) -> tuple[list[float], list[float]]: ...
    @property
    def nbytes(self) -> int: ...

class Norm:
    def __init__(self, weight: Sequence[float], epsilon: float, bias: Sequence[float] = ()) -> None: ...

class AttentionStyle:
    def __init__(
        self,
        frequencies: _Floats,
        long_frequencies: _Floats,
        axes: Sequence[int],
        amplitude: float,
        scale: float,
        window: int,
        cap: float,
        looks_ahead: bool = False,
        query_growth: float = 0.0,
        growth_length: int = 1,
    ) -> None: ...

class Sinks:
    def __init__(self, scores: _Floats) -> None: ...

class ExpertsStyle:
    def __init__(
        self,
        active: int,
        activation: Activation,
        scores_by_sigmoid: bool,
        normalizes: bool,
        choice_bias: _Floats,
        scales: _Floats,
        is_interleaved: bool,
        clamp: tuple[float, float] | None,
    ) -> None: ...

class Experts:
    def __init__(self, matrices: Sequence[tuple[Matrix, Matrix]], style: ExpertsStyle) -> None: ...

class Cache:
    def __init__(self, layers: int, heads: int, head_size: int, blocks: int, format: CacheFormat) -> None: ...
    def discard(self) -> None: ...

class Convolution:
    def __init__(self, weight: _Floats, bias: _Floats, site: int) -> None: ...

class Heads:
    def __init__(self, count: int, key_heads: int, key_size: int, value_size: int) -> None: ...

class GatedNorm:
    def __init__(self, weight: _Floats, epsilon: float, site: int) -> None: ...

class Recurrence:
    @staticmethod
    def short_convolution(convolution: Convolution) -> Recurrence: ...
    @staticmethod
    def delta_net(
        convolution: Convolution, heads: Heads, rates: _Floats, step_bias: _Floats, norm: GatedNorm
    ) -> Recurrence: ...
    @staticmethod
    def mamba2(
        convolution: Convolution,
        heads: Heads,
        rates: _Floats,
        step_bias: _Floats,
        norm: GatedNorm,
        skip: _Floats,
        least_step: float,
        most_step: float,
    ) -> Recurrence: ...

class State:
    def __init__(self, layers: int, floats: int, slots: int) -> None: ...
    def discard(self) -> None: ...

_StateSlots: TypeAlias = tuple[int | None, Sequence[tuple[int, int]]]  # the slot to read, and the writes

class Workspace:
    def __init__(self, level: str, threads: int) -> None: ...

class Rows: ...

_Result = TypeVar("_Result")

class Pass:
    def __init__(
        self, workspace: Workspace, cache: Cache | None, spans: Sequence[_Span], window_cache: Cache | None = None
    ) -> None: ...
    def blank(self, width: int) -> Rows: ...
    def overwrite(self, rows: Rows, first_row: int, values: Any) -> None: ...
    def scale_rows(self, rows: Rows, factors: _Floats) -> None: ...
    def store(self, rows: Rows, layer: int) -> None: ...
    def cross_attention(self, rows: Rows, layer: int, scale: float) -> Rows: ...
    def embed(self, table: Matrix, token_ids: Sequence[int], site: int) -> Rows: ...
    def linear(self, rows: Rows, matrix: Matrix, site: int) -> Rows: ...
    def add_norm(self, hidden: Rows, update: Rows | None, scale: float, norm: Norm, site: int) -> Rows: ...
    def normalize(self, rows: Rows, norm: Norm, site: int, first_head: int, heads: int) -> None: ...
    def rescale(self, rows: Rows, scale: float, cap: float) -> None: ...
    def attention(self, rows: Rows, layer: int, style: AttentionStyle, sinks: Sinks | None = None) -> Rows: ...
    def shared_attention(self, queries: Rows, indices: Sequence[int], layer: int, style: AttentionStyle) -> Rows: ...
    def use_state(self, state: State, slots: Sequence[_StateSlots]) -> None: ...
    def recur(self, rows: Rows, layer: int, recurrence: Recurrence) -> Rows: ...
    def gated_activation(self, rows: Rows, activation: Activation) -> Rows: ...
    def bidirectional_attention(self, rows: Rows, scale: float) -> Rows: ...
    def activate(self, rows: Rows, activation: Activation) -> None: ...
    def experts(
        self, rows: Rows, logits: Rows, experts: Experts, first_site: int, shared: Rows | None, shared_gate: Rows | None
    ) -> Rows: ...
    def add(self, rows: Rows, other: Rows, scale: float) -> None: ...
    def gate(self, rows: Rows, gates: Rows, activation: Activation) -> None: ...
    def columns(self, rows: Rows, ranges: Sequence[tuple[int, int]]) -> Rows: ...
    def select(self, rows: Rows, indices: Sequence[int]) -> Rows: ...
    def compute(self, queue: Callable[[], _Result]) -> _Result: ...
    def read(self, rows: Rows) -> NDArray[np.float32]: ...
