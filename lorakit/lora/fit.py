"""Accounts for every tensor of an adapter against the base model, from shapes alone."""

from dataclasses import dataclass

from lorakit.base.errors import AdapterError
from lorakit.base.hub import label_of
from lorakit.lora.base import Base, Target
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Shapes
from lorakit.lora.keys import Role, SavedModule, sort_keys


@dataclass(frozen=True)
class Fit:
    modules: dict[str, SavedModule]  # by the base's names, in the base's order
    vocabulary_size: int


def fit_to_base(shapes: Shapes, config: AdapterConfig, base: Base) -> Fit:
    found: dict[str, SavedModule] = {}
    for module in sort_keys(shapes, config):
        name = base.modules.find(module.name)
        if name is None:
            raise AdapterError(
                f"the tensor {module.first_key} matches no module of ", label_of(base.name), ". Is it for another base model?"
            )
        if found.setdefault(name, module) is not module:
            raise AdapterError(
                f"{module.first_key} and {found[name].first_key} are of the same module. Save one adapter alone."
            )
    if base.modules.tied:
        _follow_ties(found, config, base)
    vocabulary_size = _vocabulary_size(found, shapes, config, base)
    table_rows = {
        base.modules.embedding: vocabulary_size + base.modules.input_only_tokens,
        base.modules.head: vocabulary_size,
    }
    for name, module in found.items():
        target = base.modules.targets[name]
        if target.kind == "fixed" and set(module.keys) != {"bias"}:
            raise AdapterError(
                f"the tensor {module.first_key} changes a vision tower's convolution or position table, which is "
                "not supported. Leave it out of target_modules and modules_to_save."
            )
        _check_shapes(module, shapes, _expected_shapes(module, target, table_rows.get(name, target.rows), config))
    return Fit({name: found[name] for name in base.modules.targets if name in found}, vocabulary_size)


def _follow_ties(found: dict[str, SavedModule], config: AdapterConfig, base: Base) -> None:
    """What PEFT writes into a tied table shows in both its places. LoRA and a saved copy stay in their own."""
    embedding, head = base.modules.embedding, base.modules.head
    ties: list[tuple[str, str, Role]] = [
        (embedding, head, "weight"),
        (head, embedding, "weight"),
        (embedding, head, "tokens"),
    ]
    for giver, taker, role in ties:
        if (
            giver in found
            and role in found[giver].keys
            and not config.saves_whole(giver)
            and not config.saves_whole(taker)
        ):
            name = found[giver].name if role == "tokens" and taker not in found else taker
            found.setdefault(taker, SavedModule(name)).keys.setdefault(role, found[giver].keys[role])


def _vocabulary_size(found: dict[str, SavedModule], shapes: Shapes, config: AdapterConfig, base: Base) -> int:
    sizes = []
    for name in (base.modules.embedding, base.modules.head):
        module = found.get(name, SavedModule(name))
        saved = shapes[module.keys["weight"]] if "weight" in module.keys else []
        size = saved[0] if saved else base.modules.targets[name].rows
        trained = config.tokens_of(module.name) if "tokens" in module.keys else ()
        added = {token for token in trained if token >= size}
        if len(set(trained)) < len(trained) or max(added, default=size - 1) != size + len(added) - 1:
            raise AdapterError(
                f"trainable_token_indices repeats a token, or lies beyond the {size} rows of {name}. "
                "If the model was resized, save the adapter with save_embedding_layers=True."
            )
        sizes.append(size + len(added))
    if sizes[0] - sizes[1] != base.modules.input_only_tokens:
        raise AdapterError(
            f"it gives the embedding {sizes[0]} tokens and the head {sizes[1]}. "
            "Save it with save_embedding_layers=True, or with both in modules_to_save."
        )
    return sizes[1]


def _expected_shapes(module: SavedModule, target: Target, rows: int, config: AdapterConfig) -> dict[Role, list[int]]:
    expected: dict[Role, list[int]] = {} if target.bias is None else {"bias": [rows]}
    if target.kind in ("norm", "fixed"):
        return expected | {"weight": [rows]}
    columns, rank = target.columns, config.rank_of(module.name)
    expected["weight"] = [columns, rows] if target.transposed else [rows, columns]
    if "tokens" in module.keys:
        expected["tokens"] = [len(config.tokens_of(module.name)), columns]
    if target.kind == "embedding":
        return expected | {"table_down": [rank, rows], "table_up": [columns, rank], "magnitude": [columns]}
    return expected | {"down": [rank, columns], "up": [rows, rank], "up_bias": [rows], "magnitude": [rows]}


def _check_shapes(module: SavedModule, shapes: Shapes, expected: dict[Role, list[int]]) -> None:
    for role, key in module.keys.items():
        if role not in expected:
            raise AdapterError(f"the tensor {key} has no counterpart in the base model. Is it for another base model?")
        if shapes[key] != expected[role] or 0 in shapes[key]:
            width = {"down": 1, "table_down": 1, "up": 0, "table_up": 0}.get(role)
            only_rank = width is not None and shapes[key][width : width + 1] == [expected[role][width]]
            question = "Is the config from another run?" if only_rank else "Is it for another base model?"
            raise AdapterError(f"the tensor {key} has shape {shapes[key]}, but {expected[role]} is needed. {question}")
