"""One base model and any number of hot-swappable LoRA adapters, in one batch.

Everything that is not exported here is private.
"""

from typing import TYPE_CHECKING

from lorakit.errors import LorakitError, LorakitWarning
from lorakit.request import Completion, Delta, Request
from lorakit.tracing.trace import Trace

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine
else:

    def __getattr__(name: str) -> type:
        # Engine brings torch, which takes seconds that `lorakit --help` should not.
        if name != "Engine":
            raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
        from lorakit.engine.engine import Engine

        return Engine


__all__ = ["Completion", "Delta", "Engine", "LorakitError", "LorakitWarning", "Request", "Trace"]
