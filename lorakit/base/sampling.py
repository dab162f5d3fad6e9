"""What sampling gives for one position."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Choice:
    """A token with its scores.

    They are the model's own, before any bias, penalty or temperature, unless `logprobs_mode` says otherwise.
    """

    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
