"""One base model and any number of hot-swappable LoRA adapters, in one batch.

Everything that is not exported here is private.
"""

import importlib
from typing import TYPE_CHECKING

from lorakit.base.errors import LorakitError, LorakitWarning
from lorakit.base.options import EXAMPLE_ADAPTERS
from lorakit.base.settings import Request
from lorakit.results import Classification, Completion, Delta

if TYPE_CHECKING:
    from lorakit.api import Engine
    from lorakit.evaluation.report import Report
    from lorakit.tracing.trace import Trace
else:

    def __getattr__(name: str) -> object:
        # On first use, since Engine brings torch, which takes seconds that `lorakit --help` should not.
        modules = {"Engine": "lorakit.api", "Report": "lorakit.evaluation.report", "Trace": "lorakit.tracing.trace"}
        if name == "training":
            return importlib.import_module("lorakit.training")
        if name not in modules:
            raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


__all__ = [
    "EXAMPLE_ADAPTERS",
    "Classification",
    "Completion",
    "Delta",
    "Engine",
    "LorakitError",
    "LorakitWarning",
    "Report",
    "Request",
    "Trace",
]
