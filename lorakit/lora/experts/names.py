"""The names that experts and routers had before transformers stacked the experts."""

import re

from lorakit.lora.base import Modules

_RENAMINGS = (
    # Granite
    (re.compile(r"\.block_sparse_moe\.input_linear\.weight$"), ".block_sparse_moe.experts.gate_up_proj"),
    (re.compile(r"\.block_sparse_moe\.output_linear\.weight$"), ".block_sparse_moe.experts.down_proj"),
    (re.compile(r"\.router\.layer$"), ".router"),
    # Mixtral and its like
    (re.compile(r"\.block_sparse_moe\.(gate$|experts\.\d)"), r".mlp.\1"),
    (re.compile(r"(\.experts\.\d+)\.w1$"), r"\1.gate_proj"),
    (re.compile(r"(\.experts\.\d+)\.w3$"), r"\1.up_proj"),
    (re.compile(r"(\.experts\.\d+)\.w2$"), r"\1.down_proj"),
)


def current_name(name: str) -> str:
    """Of a module, or of a stack."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def find_module(modules: Modules, saved_name: str) -> str | None:
    return modules.find(saved_name) or modules.find(current_name(saved_name))
