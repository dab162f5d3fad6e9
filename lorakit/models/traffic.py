"""How many bytes of weights a step reads. In a mixture of experts, that depends on its rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightTraffic:
    all_bytes: int
    expert_bytes: int = 0  # those among them that are read only for the rows that choose them
    active_share: float = 1.0  # of the experts, that one row chooses

    def step_bytes(self, rows: int) -> float:
        """As if rows chose evenly and independently. Real ones agree more often, and so read a little less."""
        return self.all_bytes - self.expert_bytes * (1 - self.active_share) ** rows

    def growth(self, rows: int) -> float:
        """Relative to a step of one row."""
        return self.step_bytes(rows) / self.step_bytes(1)
