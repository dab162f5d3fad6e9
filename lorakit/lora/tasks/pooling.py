"""How sentence-transformers' files say that a text becomes one vector."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorakit.base.checks import LARGEST_COUNT, Checker
from lorakit.base.errors import AdapterError, LorakitError
from lorakit.base.events import TaskName
from lorakit.base.files import read_json_value
from lorakit.base.hub import Repository, read_fields
from lorakit.lora.tasks import files

# Older versions have a flag for each mode.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Dividing by the root of the length gives the mean's direction, which is all that a unit vector keeps.
_OUR_NAMES = {"lasttoken": "last", "mean_sqrt_len_tokens": "mean"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
# Of `processing_kwargs`: these change how texts are batched or cut, and no whole text's tokens.
_BATCHING_OPTIONS = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length", "restore_suffix")

_check = Checker(AdapterError)


@dataclass(frozen=True)
class PoolingConfig:
    """The defaults are for a model without such files."""

    mode: str = "last"  # it may be one that lorakit does not have, which a request can override
    includes_prompt: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    dimensions: int | None = None
    max_tokens: int | None = None
    lower_case: bool = False
    # If a text is a user's message in the chat template, that template's variables.
    chat_variables: Mapping[str, Any] | None = None
    # Why the files cannot be followed. That stops only `embed`, since a model may also generate.
    problem: LorakitError | None = field(default=None, repr=False)


def narrow_tasks(tasks: frozenset[TaskName], repository: Repository | None) -> frozenset[TaskName]:
    """An adapter without a task_type is only for embedding if sentence-transformers saved it."""
    if "embed" in tasks and repository and has_pooling_files(repository):
        return frozenset({"embed"})
    return tasks


def has_pooling_files(repository: Repository) -> bool:
    return bool(repository.file(files.MODULES) or repository.file(files.POOLING))


def read_pooling(repository: Repository | None) -> PoolingConfig | None:
    """None if sentence-transformers did not save it."""
    if repository is None or not has_pooling_files(repository):
        return None
    try:
        _check_modules(repository)
        return _read(repository)
    except AdapterError as error:
        subject = ("The sentence-transformers files of ", repository.label)
        problem = AdapterError(*subject, " cannot be used: ", *error.args)
        return PoolingConfig(problem=problem)


def _check_modules(repository: Repository) -> None:
    path = repository.file(files.MODULES)
    modules = read_json_value(path) if path else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise AdapterError(f"{files.MODULES} holds no list of modules.")
    for module in modules:
        kind = str(module.get("type"))
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in _KNOWN_MODULES:
            raise AdapterError(f"{files.MODULES} has a module of type {kind[:200]}, which is not supported.")
    if not repository.file(files.POOLING):
        raise AdapterError(f"{files.POOLING} is missing.")


def _read(repository: Repository) -> PoolingConfig:
    pooling = read_fields(repository, files.POOLING)
    model = read_fields(repository, files.PROMPTS)
    transformer = read_fields(repository, files.TRANSFORMER)
    tokenizer = read_fields(repository, "tokenizer_config.json")
    prompts = {name: _check.text("A prompt", text or "") for name, text in _table(model, "prompts").items()}
    default_prompt_name = model.get("default_prompt_name")
    if default_prompt_name is not None:
        _check.choice("default_prompt_name", default_prompt_name, prompts)
    return PoolingConfig(
        mode=_mode(pooling),
        includes_prompt=_check.flag("include_prompt", pooling.get("include_prompt", True)),
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        dimensions=_count(model, "truncate_dim"),
        max_tokens=_count(transformer, "max_seq_length") or _count(tokenizer, "model_max_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        chat_variables=_chat_variables(transformer),
    )


def _mode(pooling: Mapping[str, Any]) -> str:
    """Several modes mean that their vectors are joined."""
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)]
    if not isinstance(modes, list):
        modes = [modes]
    joined = " and ".join(map(str, modes)) or "mean"
    return _OUR_NAMES.get(joined, joined)


def _chat_variables(transformer: Mapping[str, Any]) -> dict[str, Any] | None:
    processing = _table(transformer, "processing_kwargs")
    for group in ("common", "text"):
        for name in _table(processing, group):
            if name not in _BATCHING_OPTIONS:
                raise AdapterError(f"processing_kwargs sets {name[:200]}, which is not supported.")
    if "message" not in _table(transformer, "modality_config"):
        return None
    variables = _table(processing, "chat_template")
    return {name: value for name, value in variables.items() if name not in _BATCHING_OPTIONS}


def _table(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = fields.get(name) or {}
    if not isinstance(table, dict):
        raise _check.refuse(name, "an object", table)
    return table


def _count(fields: Mapping[str, Any], name: str) -> int | None:
    value = fields.get(name)
    is_unlimited = isinstance(value, int | float) and value > LARGEST_COUNT  # transformers writes 1e30
    return None if value is None or is_unlimited else _check.whole(name, value, 1)
