"""The blocks of the layers with a sliding window, which a sequence lets go of as it advances."""

from lorakit.base.batch import BLOCK_TOKENS, NO_BLOCK, blocks_for
from lorakit.base.events import GroupName
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.branches import Branches
from lorakit.engine.cache.group import QUESTION_TOKENS, contents_of
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.sequence import Sequence

# Of the blocks that were passed in the middle of a text. More would undo what a window saves.
_MOST_EXPENDABLE = blocks_for(1024)


def most_window_blocks(window: int, span_tokens: int) -> int:
    """What one sequence holds at most: its window, the block that it is in, and one span."""
    return blocks_for(window - 1) + 1 + blocks_for(span_tokens)


class WindowCache:
    """A hit needs only the window before its end, so passed blocks are worth keeping at few places.

    Those are the end of a prompt, the end of an answer and a branch. The others are expendable.
    """

    name: GroupName = "window"

    def __init__(self, plan: CachePlan, prefix_caching: bool, branches: Branches) -> None:
        most_expendable = plan.window_blocks // 4
        if not plan.is_resident:
            most_expendable = min(most_expendable, _MOST_EXPENDABLE)
        self.pool = BlockPool(plan.window_blocks, most_expendable, branches.awaited)
        self._window_blocks = blocks_for(plan.window - 1)  # what the row after an edge looks back on
        self._most_held = most_window_blocks(plan.window, plan.span_tokens)
        self._most_headroom = max(0, min(self._window_blocks, plan.window_blocks - self._most_held))
        self._prefix_caching = prefix_caching
        self._branches = branches

    def longest_hit(self, keys: list[bytes], most_blocks: int) -> int:
        edge = most_blocks
        for index in reversed(range(most_blocks)):
            if index < edge - self._window_blocks:
                break
            if self.pool.get(keys[index]) is None:
                edge = index
        return edge

    def has_room(self, sequence: Sequence, length: int, hit_blocks: int | None) -> bool:
        hits, new_blocks = self._needs(sequence, length, hit_blocks)
        if not hits and not new_blocks:
            return True
        # One sequence fewer costs less than losing the window that a queue of questions waits for.
        headroom = min(self.pool.spared, self._most_headroom)
        return self.pool.has_room(hits, new_blocks + headroom)

    def reserve(self, sequence: Sequence, length: int, hit_blocks: int | None) -> None:
        hits, new_blocks = self._needs(sequence, length, hit_blocks)
        if hit_blocks:
            sequence.window_blocks += [NO_BLOCK] * self._first_needed(hit_blocks)
            self.pool.favor(hits)
        sequence.window_blocks += self.pool.acquire(hits, new_blocks)

    def commit(self, sequence: Sequence, length: int) -> None:
        blocks = sequence.window_blocks
        old_edge = sequence.computed // BLOCK_TOKENS
        edge = length // BLOCK_TOKENS
        if self._prefix_caching:
            for index in range(old_edge, edge):
                blocks[index] = self.pool.publish(blocks[index], contents_of(sequence, index), is_expendable=True)
        for index in range(self._first_needed(old_edge), self._first_needed(edge)):
            if self._prefix_caching and self._is_worth_keeping(sequence, index):
                self.pool.favor([blocks[index]])
            self.pool.release([blocks[index]])
            blocks[index] = NO_BLOCK
        kept_blocks = blocks_for(len(sequence.tokens))
        if len(blocks) > kept_blocks:
            self.pool.release(blocks[kept_blocks:])
            del blocks[kept_blocks:]

    def release(self, sequence: Sequence) -> None:
        held = sequence.window_blocks[self._first_needed(sequence.computed // BLOCK_TOKENS) :]
        self.pool.favor(held)
        self.pool.release(held)
        sequence.window_blocks = []

    def _first_needed(self, edge: int) -> int:
        """Counted from the last edge and not from the last token, so that a hit can end there."""
        return max(0, edge - self._window_blocks)

    def _needs(self, sequence: Sequence, length: int, hit_blocks: int | None) -> tuple[list[int], int]:
        """The cached blocks to take, and how many new ones.

        A long prompt takes its most at once, so that it is not admitted only to be preempted.
        """
        if hit_blocks is None:
            first = self._first_needed(sequence.computed // BLOCK_TOKENS)
            hits = []
            stop = len(sequence.window_blocks)
        else:
            first = self._first_needed(hit_blocks)
            hits = self.pool.find(sequence.block_keys[first:hit_blocks])
            stop = hit_blocks
        wanted_stop = min(blocks_for(length), first + self._most_held)
        return hits, max(0, wanted_stop - stop)

    def _is_worth_keeping(self, sequence: Sequence, index: int) -> bool:
        # A hit that ends at one of these edges needs the block.
        first_edge = index + 1
        last_edge = index + self._window_blocks
        question_start = (sequence.prompt_length - QUESTION_TOKENS) // BLOCK_TOKENS
        if question_start <= last_edge and first_edge * BLOCK_TOKENS <= sequence.prompt_length:
            return True
        return self._branches.any_between(sequence, first_edge, last_edge)
