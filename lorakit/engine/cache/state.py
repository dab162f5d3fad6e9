"""The slots of recurrent state: one for each running sequence, and snapshots for the prefix cache.

A state cannot be wound back. So whatever position may be resumed from is stored in a slot of its
own while it is computed: a block's edge for a later hit, and every guess for its rejection.
"""

from dataclasses import dataclass, field

from lorakit.base.batch import BLOCK_TOKENS, StateSlots
from lorakit.base.events import GroupName
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.branches import Branches
from lorakit.engine.cache.group import QUESTION_TOKENS, contents_of
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.sequence import Sequence, Span

SNAPSHOT_SPACING = 128  # in tokens
_SPACING_BLOCKS = SNAPSHOT_SPACING // BLOCK_TOKENS
# Each is twice the one before, so that half of even a short document is reused.
_EARLY_EDGES = (1, 2, 4)
# The next turn of a chat may lack the last few tokens of this one's prompt.
_LAST_EDGES = 2


@dataclass
class _Holding:
    """The slots of one running sequence."""

    own: int  # which no other sequence reads, so a step may overwrite it
    current: int | None  # with the state after `computed` tokens: `own`, a snapshot, or None for zeros
    spare: list[int] = field(default_factory=list)  # for this step's guesses
    written: dict[int, int] = field(default_factory=dict)  # since the last commit, by position
    last_snapshot: bytes | None = None  # the key of its latest within the answer
    is_last_temporary: bool = False  # whether that one goes when the answer reaches its next edge


class StateCache:
    name: GroupName = "state"

    def __init__(self, plan: CachePlan, prefix_caching: bool, branches: Branches) -> None:
        self.pool = BlockPool(plan.state_slots, most_expendable=plan.state_slots // 2, awaited=branches.awaited)
        # Without room for snapshots, a crowd of questions on one document would each compute it.
        self._most_in_use = plan.state_slots - (plan.state_slots // 4 if prefix_caching else 0)
        # Nor may one step's new snapshots push out all the old ones.
        self._least_idle = max(1, plan.state_slots // 8)
        self._prefix_caching = prefix_caching
        self._branches = branches
        self._holdings: dict[Sequence, _Holding] = {}

    def longest_hit(self, keys: list[bytes], most_blocks: int) -> int:
        edge = most_blocks
        while edge and self.pool.get(keys[edge - 1]) is None:
            edge -= 1
        return edge

    def has_room(self, sequence: Sequence, length: int, hit_blocks: int | None) -> bool:
        room = max(0, self._most_in_use - self.pool.in_use)
        if hit_blocks is None:
            return self._missing_spares(sequence, length) <= room
        needed = 2 if hit_blocks else 1  # its own, and the snapshot until that has been read
        return needed <= room

    def reserve(self, sequence: Sequence, length: int, hit_blocks: int | None) -> None:
        if hit_blocks is None:
            if missing := self._missing_spares(sequence, length):
                self._holdings[sequence].spare += self.pool.acquire([], missing)
            return
        hits = self.pool.find([sequence.block_keys[hit_blocks - 1]]) if hit_blocks else []
        self.pool.favor(hits)
        own = self.pool.acquire(hits, 1)[-1]
        self._holdings[sequence] = _Holding(own, hits[0] if hits else None)

    def assign(self, span: Span) -> StateSlots:
        """The slots that a span reads and writes. It may go on from another that is not committed."""
        holding = self._holdings[span.sequence]
        read = holding.written.get(span.start, holding.current)
        if span.drafts:
            slots = {position: holding.spare.pop() for position in range(span.start + 1, span.stop + 1)}
        else:
            slots = {span.stop: holding.own} | self._snapshot_slots(span)
        holding.written |= slots
        return StateSlots(read, tuple((position - span.start, slots[position]) for position in sorted(slots)))

    def commit(self, sequence: Sequence, length: int) -> None:
        holding = self._holdings[sequence]
        written = holding.written
        if not written and not holding.spare:
            return
        held = self._held(holding)
        if length > sequence.computed:
            holding.current = written[length]
            is_snapshot = False
            for position, slot in sorted(written.items()):
                if self._prefix_caching and position <= length and slot != holding.own and not position % BLOCK_TOKENS:
                    published = self._publish(sequence, holding, position // BLOCK_TOKENS, slot)
                    held[held.index(slot)] = published
                    if position == length:
                        holding.current = published
                        is_snapshot = True
            if not is_snapshot:
                holding.own = holding.current
        holding.written = {}
        holding.spare = []
        for slot in self._held(holding):
            held.remove(slot)
        self.pool.release(held[::-1])  # so that the earliest snapshot is the first to be evicted

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence, None)
        if holding is None:
            return
        if holding.last_snapshot:
            self.pool.favor(self.pool.find([holding.last_snapshot]))
        self.pool.release(self._held(holding))

    def _held(self, holding: _Holding) -> list[int]:
        """Each slot that it has pinned, once."""
        others = [holding.current, *(slot for _, slot in sorted(holding.written.items())), *holding.spare]
        return [holding.own, *(slot for slot in others if slot is not None and slot != holding.own)]

    def _missing_spares(self, sequence: Sequence, length: int) -> int:
        guesses = length - len(sequence.tokens)
        if guesses <= 0:
            return 0
        return max(0, guesses + 1 - len(self._holdings[sequence].spare))

    def _snapshot_slots(self, span: Span) -> dict[int, int]:
        """By position. Where room is short, the latest positions get it."""
        slots: dict[int, int] = {}
        if not self._prefix_caching:
            return slots
        sequence = span.sequence
        for edge in range(span.stop // BLOCK_TOKENS, span.start // BLOCK_TOKENS, -1):
            is_wanted = _is_regular(edge) or _is_at_the_end(sequence, edge) or self._is_branch(sequence, edge)
            if is_wanted and self.pool.has_room([], 1 + self._least_idle):
                (slots[edge * BLOCK_TOKENS],) = self.pool.acquire([], 1)
        return slots

    def _publish(self, sequence: Sequence, holding: _Holding, edge: int, slot: int) -> int:
        """Make a slot a snapshot. Returns the one that is held in its place, as `BlockPool.publish`."""
        contents = contents_of(sequence, edge - 1)
        is_branch = self._is_branch(sequence, edge)
        is_in_answer = contents.stop >= sequence.prompt_length
        if is_in_answer:
            is_likely = not _is_regular(edge)  # it is then the answer's last, or soon forgotten
        else:
            is_likely = contents.stop + QUESTION_TOKENS + SNAPSHOT_SPACING > sequence.prompt_length
        published = self.pool.publish(slot, contents, is_expendable=not (is_likely or is_branch))
        if is_in_answer:
            if holding.last_snapshot and holding.is_last_temporary:
                self.pool.forget_idle([holding.last_snapshot])
            holding.last_snapshot = contents.key
            is_own_work = published == slot and contents.stop > sequence.prompt_length
            holding.is_last_temporary = is_own_work and not _is_regular(edge) and not is_branch
        return published

    def _is_branch(self, sequence: Sequence, edge: int) -> bool:
        return self._branches.any_between(sequence, edge, edge)


def _is_regular(edge: int) -> bool:
    return edge % _SPACING_BLOCKS == 0 or edge in _EARLY_EDGES


def _is_at_the_end(sequence: Sequence, edge: int) -> bool:
    """Of the prompt, or of the answer so far."""
    last_prompt_edge = (sequence.prompt_length - 1) // BLOCK_TOKENS
    if last_prompt_edge - _LAST_EDGES < edge <= last_prompt_edge:
        return True
    return edge == len(sequence.tokens) // BLOCK_TOKENS
