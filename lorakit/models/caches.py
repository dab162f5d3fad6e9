"""What layers declare that they keep of a sequence. Each declaration gives the layer's index in its memory."""

from lorakit.backends.protocol import CacheLayout, CacheShape, StateShape
from lorakit.base.errors import ModelError


class CacheLayers:
    """The layers that keep their keys and values in one cache. They all have the same heads."""

    def __init__(self) -> None:
        self.shape: CacheShape | None = None

    def add(self, heads: int, head_size: int) -> int:
        index = self.shape.layers if self.shape else 0
        if self.shape not in (None, CacheShape(index, heads, head_size)):
            raise ModelError("Layers of one kind differ in their keys' heads, which a paged KV cache cannot serve.")
        self.shape = CacheShape(index + 1, heads, head_size)
        return index


class SequenceCaches:
    def __init__(self) -> None:
        self._full = CacheLayers()
        self._windowed = CacheLayers()
        self._window = 0
        self._state = StateShape(layers=0, floats=0)

    @property
    def layout(self) -> CacheLayout:
        state = self._state if self._state.layers else None
        return CacheLayout(self._full.shape, self._windowed.shape, self._window, state)

    def add_attention(self, heads: int, head_size: int, window: int) -> int:
        """Layers with a window are counted apart from those with none, whose `window` is 0."""
        self._window = max(self._window, window)
        group = self._windowed if window else self._full
        return group.add(heads, head_size)

    def add_state(self, floats: int) -> int:
        """A recurrent layer. Each gets as much room as the largest."""
        index = self._state.layers
        self._state = StateShape(index + 1, max(self._state.floats, floats, 1))  # a kernel of 1 keeps nothing
        return index
