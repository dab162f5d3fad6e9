"""Where other prompts part from a sequence's."""

from collections import Counter

from lorakit.engine.sequence import Sequence


class Branches:
    """A window or a state is kept at few places, and a branch is where one is most likely needed.

    A place is an *edge*: the number of full blocks before it.
    """

    def __init__(self) -> None:
        self._waiting: dict[Sequence, list[bytes]] = {}  # the keys that each could reuse
        self.awaited: Counter[bytes] = Counter()  # how many of them could reuse each block
        self._matched: dict[Sequence, int] = {}  # where each running one left the cached prompts

    def expect(self, sequence: Sequence, keys: list[bytes]) -> None:
        self._waiting[sequence] = keys
        self.awaited.update(keys)

    def admit(self, sequence: Sequence, matched_blocks: int) -> None:
        self.forget(sequence)
        self._matched[sequence] = matched_blocks

    def forget(self, sequence: Sequence) -> None:
        self._matched.pop(sequence, None)
        for key in self._waiting.pop(sequence, ()):
            self.awaited[key] -= 1
            if not self.awaited[key]:
                del self.awaited[key]

    def any_between(self, sequence: Sequence, first_edge: int, last_edge: int) -> bool:
        """Whether an earlier or a waiting prompt parts from this one there. Both edges count."""
        if first_edge <= self._matched[sequence] <= last_edge:
            return True
        return self._followers(sequence, first_edge) > self._followers(sequence, last_edge + 1)

    def _followers(self, sequence: Sequence, edge: int) -> int:
        """How many waiting prompts could reuse the sequence up to that edge."""
        keys = sequence.block_keys
        return self.awaited[keys[edge - 1]] if edge <= len(keys) else 0
