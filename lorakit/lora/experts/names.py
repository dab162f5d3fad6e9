"""The names that experts and routers had before transformers stacked the experts, or have in a trainer."""

import re

from lorakit.lora.base import Modules

_MIXTRAL_LEAVES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
CURRENT_LEAVES = {older: leaf for leaf, older in _MIXTRAL_LEAVES.items()}
_RENAMINGS = (
    # gpt-oss, as Unsloth rebuilds it for bitsandbytes
    (re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)$"), r".experts.\2.\1"),
    (re.compile(r"\.router\.linear$"), ".router"),
    # Granite
    (re.compile(r"\.block_sparse_moe\.input_linear\.weight$"), ".block_sparse_moe.experts.gate_up_proj"),
    (re.compile(r"\.block_sparse_moe\.output_linear\.weight$"), ".block_sparse_moe.experts.down_proj"),
    (re.compile(r"\.router\.layer$"), ".router"),
    # Mixtral and its like
    (re.compile(r"\.block_sparse_moe\.(gate$|experts\.\d)"), r".mlp.\1"),
    *((re.compile(rf"(\.experts\.\d+)\.{older}$"), rf"\1.{leaf}") for leaf, older in _MIXTRAL_LEAVES.items()),
)


def current_name(name: str) -> str:
    """Of a module, or of a stack."""
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def with_older_leaf(name: str) -> str:
    """One of an expert's modules, as the files of Mixtral and its like end its name."""
    expert, _, leaf = name.rpartition(".")
    return f"{expert}.{_MIXTRAL_LEAVES.get(leaf, leaf)}"


def find_module(modules: Modules, saved_name: str) -> str | None:
    return modules.find(saved_name) or modules.find(current_name(saved_name))
