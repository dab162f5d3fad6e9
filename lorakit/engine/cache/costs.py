"""What a model's caches take in bytes, and how `kv_cache_tokens` sizes each of them."""

from dataclasses import dataclass

from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.engine.cache.group import QUESTION_TOKENS
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.cache.windows import most_window_blocks

_LEAST_WINDOW_SHARE = 0.25  # of the tokens
_LEAST_WINDOWS = 4  # long sequences, each with the window at its prompt's end
_TOKENS_PER_SLOT = 64
_EXTRA_SLOTS = 8
_LEAST_SLOTS = 4


@dataclass(frozen=True)
class CacheCosts:
    full_token_bytes: int  # in all the layers with full attention
    window_token_bytes: int
    window: int
    slot_bytes: int

    def sequence_bytes(self, tokens: int) -> int:
        """What one sequence of that length needs to go on."""
        windowed_tokens = min(tokens, self.window)
        return tokens * self.full_token_bytes + windowed_tokens * self.window_token_bytes + self.slot_bytes

    def kv_bytes(self, blocks: int, window_blocks: int) -> int:
        return (blocks * self.full_token_bytes + window_blocks * self.window_token_bytes) * BLOCK_TOKENS

    def planned_bytes(self, plan: CachePlan) -> int:
        return self.kv_bytes(plan.blocks, plan.window_blocks) + plan.state_slots * self.slot_bytes


@dataclass(frozen=True)
class CachePlanner:
    """Any plan has room for one sequence of its tokens, so a request that intake accepts can finish."""

    costs: CacheCosts
    context: int
    span_tokens: int
    state_bytes: int  # what state may take even where keys and values take less
    is_resident: bool

    def plan(self, tokens: int) -> CachePlan:
        blocks = blocks_for(tokens)
        window_blocks = self._window_blocks(blocks)
        state_slots = self._state_slots(tokens, self.costs.kv_bytes(blocks, window_blocks))
        return CachePlan(blocks, window_blocks, state_slots, self.costs.window, self.span_tokens, self.is_resident)

    def bytes_for(self, tokens: int) -> int:
        return self.costs.planned_bytes(self.plan(tokens))

    def _window_blocks(self, blocks: int) -> int:
        window = self.costs.window
        if not window:
            return 0
        # A sequence of half the context holds this share, so a long window saves little.
        share = max(_LEAST_WINDOW_SHARE, 2 * window / self.context)
        least = _LEAST_WINDOWS * (most_window_blocks(window, self.span_tokens) + blocks_for(QUESTION_TOKENS))
        return min(blocks, max(int(share * blocks), least))

    def _state_slots(self, tokens: int, kv_bytes: int) -> int:
        if not self.costs.slot_bytes:
            return 0
        affordable = max(self.state_bytes, kv_bytes) // self.costs.slot_bytes
        return max(_LEAST_SLOTS, min(tokens // _TOKENS_PER_SLOT + _EXTRA_SLOTS, affordable))
