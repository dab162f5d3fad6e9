"""What a trace knows beside its events."""

from dataclasses import dataclass

from lorakit.base.errors import LorakitError

FORMAT = "lorakit-trace"
VERSION = 3  # 2 added the task to an admission, and 3 sliding windows and recurrent state


class TraceError(LorakitError):
    """A trace that cannot be written or read, or that lacks the request asked about."""


@dataclass(frozen=True, kw_only=True)
class Header:
    model: str
    text: bool  # whether events keep their token ids
    first_step: int  # how many steps the engine had run before the trace began
    block_tokens: int
