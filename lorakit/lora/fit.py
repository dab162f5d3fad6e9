"""Accounts for every tensor of an adapter against the base model, from shapes alone."""

from dataclasses import dataclass

from lorakit.base.errors import AdapterError
from lorakit.base.events import TaskName
from lorakit.base.hub import label_of
from lorakit.lora.agreement import check_agreement
from lorakit.lora.base import Base, Target
from lorakit.lora.config import ANOTHER_BASE, ANOTHER_CONFIG, AdapterConfig
from lorakit.lora.experts.fit import SavedStack, check_stacks, split_stacks
from lorakit.lora.experts.names import find_module
from lorakit.lora.files import Shapes
from lorakit.lora.keys import Role, SavedModule, sort_keys, split_classifier_head

# The axis of a LoRA matrix whose size the base decides. The other is the rank.
_WIDTH_AXIS: dict[Role, int] = {"down": 1, "table_down": 1, "up": 0, "table_up": 0}


@dataclass(frozen=True)
class Fit:
    modules: dict[str, SavedModule]  # by the base's names, in the base's order
    stacks: list[SavedStack]
    vocabulary_size: int
    tasks: frozenset[TaskName]
    classifier_head: SavedModule | None


def fit_to_base(shapes: Shapes, config: AdapterConfig, base: Base) -> Fit:
    modules, classifier_head = split_classifier_head(sort_keys(shapes, config))
    modules = _without_unused(modules, base)
    tasks = _tasks(config, classifier_head, base)
    if classifier_head:
        _check_classifier_head(classifier_head, shapes, base)
    modules, stacks = split_stacks(modules, shapes, config, base)
    found = _find_in_base(modules, base)
    check_stacks(stacks, found, config, base.modules)
    generates = "generate" in tasks
    check_agreement(found, config, base, generates)
    if base.modules.tied:
        _follow_ties(found, config, base)
    if generates:
        vocabulary_size = _vocabulary_size(found, shapes, config, base)
    else:
        found.pop(base.modules.head, None)  # its rows never reach the language model's head
        embedding_rows = _table_rows(base.modules.embedding, found, shapes, config, base)
        vocabulary_size = embedding_rows - base.modules.input_only_tokens
    _check_layer_embedding(vocabulary_size, found, shapes, config, base)
    table_rows = base.modules.table_rows(vocabulary_size)
    for name, module in found.items():
        target = base.modules.targets[name]
        rows = table_rows.get(name, target.rows)
        _check_shapes(module, shapes, _expected_shapes(module, target, rows, config))
    in_order = {name: found[name] for name in base.modules.targets if name in found}
    return Fit(in_order, stacks, vocabulary_size, tasks, classifier_head)


def _without_unused(modules: list[SavedModule], base: Base) -> list[SavedModule]:
    """What no request reaches changes no answer, in PEFT either."""
    used = [module for module in modules if not base.modules.is_unused(module.name)]
    if modules and not used:
        raise AdapterError(
            f"it does nothing here: all of its tensors, such as {modules[0].first_key}, are on parts of ",
            label_of(base.name),
            " that lorakit does not run.",
        )
    return used


def _tasks(config: AdapterConfig, classifier_head: SavedModule | None, base: Base) -> frozenset[TaskName]:
    """An adapter without a task_type or a head does whatever its base does."""
    if classifier_head:
        if config.task not in (None, "classify") or config.invocation:
            raise AdapterError(
                f"the tensor {classifier_head.first_key} is a classifier's head, but the config is "
                f"not a classifier's. {ANOTHER_CONFIG}"
            )
        return frozenset({"classify"})
    if config.task == "classify":
        raise AdapterError(
            "task_type is 'SEQ_CLS', but no tensor holds the head, score.weight. "
            "Was it trained on AutoModelForSequenceClassification?"
        )
    if config.task == "generate" and "generate" not in base.capabilities.tasks:
        raise AdapterError(
            "task_type is 'CAUSAL_LM', but ",
            label_of(base.name),
            f" is {base.capabilities.noun}, with no head that generates. {ANOTHER_BASE}",
        )
    return frozenset({config.task}) if config.task else base.capabilities.tasks


def _check_classifier_head(head: SavedModule, shapes: Shapes, base: Base) -> None:
    if "weight" not in head.keys or not head.keys.keys() <= {"weight", "bias"}:
        raise AdapterError(
            f"{head.first_key} is part of a head that is not saved as one whole weight. "
            "Train with score in modules_to_save, and not in target_modules."
        )
    labels = (shapes[head.keys["weight"]] or [1])[0]
    _check_shapes(head, shapes, {"weight": [labels, base.modules.hidden_size], "bias": [labels]})


def _find_in_base(modules: list[SavedModule], base: Base) -> dict[str, SavedModule]:
    found: dict[str, SavedModule] = {}
    for module in modules:
        key = module.first_key
        name = find_module(base.modules, module.name)
        if name is None:
            raise AdapterError(f"the tensor {key} matches no module of ", label_of(base.name), f". {ANOTHER_BASE}")
        if name in found:
            raise AdapterError(f"{key} and {found[name].first_key} are of the same module. Save one adapter alone.")
        if base.modules.targets[name].kind == "fixed" and set(module.keys) != {"bias"}:
            raise AdapterError(
                f"the tensor {key} changes a convolution or a vision tower's position table, which is "
                "not supported. Leave it out of target_modules and modules_to_save."
            )
        found[name] = module
    return found


def _follow_ties(found: dict[str, SavedModule], config: AdapterConfig, base: Base) -> None:
    """What PEFT writes into a tied table shows in both its places. LoRA and a saved copy stay in their own."""
    embedding = base.modules.embedding
    head = base.modules.head
    if config.saves_whole(embedding) or config.saves_whole(head):
        return
    ties: list[tuple[str, str, Role]] = [
        (embedding, head, "weight"),
        (head, embedding, "weight"),
        (embedding, head, "tokens"),
    ]
    for giver, taker, role in ties:
        if giver not in found or role not in found[giver].keys:
            continue
        if taker not in found:
            # The config lists trainable tokens under the name of the table that holds them.
            found[taker] = SavedModule(found[giver].name if role == "tokens" else taker)
        found[taker].keys.setdefault(role, found[giver].keys[role])


def _vocabulary_size(found: dict[str, SavedModule], shapes: Shapes, config: AdapterConfig, base: Base) -> int:
    embedding_rows = _table_rows(base.modules.embedding, found, shapes, config, base)
    head_rows = _table_rows(base.modules.head, found, shapes, config, base)
    if embedding_rows - head_rows != base.modules.input_only_tokens:
        raise AdapterError(
            f"it gives the embedding {embedding_rows} tokens and the head {head_rows}. "
            "Save it with save_embedding_layers=True, or with both in modules_to_save."
        )
    return head_rows


def _check_layer_embedding(
    tokens: int, found: dict[str, SavedModule], shapes: Shapes, config: AdapterConfig, base: Base
) -> None:
    name = base.modules.layer_embedding
    if name and (rows := _table_rows(name, found, shapes, config, base)) < tokens:
        raise AdapterError(
            f"it has {tokens} tokens, but {name} has rows for only {rows}, and PEFT would draw the others at random. "
            "Train it with that table in modules_to_save too."
        )


def _table_rows(name: str, found: dict[str, SavedModule], shapes: Shapes, config: AdapterConfig, base: Base) -> int:
    """Those of the saved table or else the base's, and any trainable tokens that continue them."""
    module = found.get(name, SavedModule(name))
    saved_shape = shapes[module.keys["weight"]] if "weight" in module.keys else []
    rows = saved_shape[0] if saved_shape else base.modules.targets[name].rows
    trained = config.tokens_of(module.name) if "tokens" in module.keys else ()
    added = {token for token in trained if token >= rows}
    has_repeats = len(set(trained)) < len(trained)
    has_gap = added != set(range(rows, rows + len(added)))
    if has_repeats or has_gap:
        raise AdapterError(
            f"trainable_token_indices repeats a token, or lies beyond the {rows} rows of {name}. "
            "If the model was resized, save the adapter with save_embedding_layers=True."
        )
    return rows + len(added)


def _expected_shapes(module: SavedModule, target: Target, rows: int, config: AdapterConfig) -> dict[Role, list[int]]:
    expected: dict[Role, list[int]] = {}
    if target.bias is not None:
        expected["bias"] = [rows]
    if target.kind in ("norm", "fixed"):
        return expected | {"weight": [rows]}
    columns = target.columns
    rank = config.rank_of(module.pattern_name)
    expected["weight"] = [columns, rows] if target.transposed else [rows, columns]
    if "tokens" in module.keys:
        expected["tokens"] = [len(config.tokens_of(module.name)), columns]
    if target.kind == "embedding":
        return expected | {"table_down": [rank, rows], "table_up": [columns, rank], "magnitude": [columns]}
    return expected | {"down": [rank, columns], "up": [rows, rank], "up_bias": [rows], "magnitude": [rows]}


def _check_shapes(module: SavedModule, shapes: Shapes, expected: dict[Role, list[int]]) -> None:
    for role, key in module.keys.items():
        if role not in expected:
            raise AdapterError(f"the tensor {key} has no counterpart in the base model. {ANOTHER_BASE}")
        shape = shapes[key]
        needed = expected[role]
        if shape != needed:
            question = ANOTHER_CONFIG if _differs_only_in_rank(role, shape, needed) else ANOTHER_BASE
            raise AdapterError(f"the tensor {key} has shape {shape}, but {needed} is needed. {question}")


def _differs_only_in_rank(role: Role, shape: list[int], needed: list[int]) -> bool:
    axis = _WIDTH_AXIS.get(role)
    return axis is not None and len(shape) == 2 and shape[axis] == needed[axis]
