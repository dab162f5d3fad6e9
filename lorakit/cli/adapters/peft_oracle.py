"""The log-probabilities that transformers and PEFT give to tokens that lorakit has scored."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers.utils.logging import disable_progress_bar

from lorakit.base.errors import AdapterError, first_line
from lorakit.base.hub import ModelIdentity, Repository
from lorakit.cli.adapters.probe_image import ProbeImage
from lorakit.cli.adapters.renaming import ClassNames
from lorakit.lora.base import plain_name
from lorakit.lora.conversion import convert
from lorakit.lora.keys import sort_keys
from lorakit.lora.source import PICKLE_FILE, WEIGHTS_FILE, AdapterSource
from lorakit.models import towers
from lorakit.models.config import read_config
from lorakit.models.formats import choose_format
from lorakit.models.formats.in_transformers import load_quantized, widen_for_peft
from lorakit.models.loading import without_load_report
from lorakit.results import Completion


def peft_scores(
    source: AdapterSource,
    base: ModelIdentity,
    completions: list[Completion],
    probe: ProbeImage | None,
    allow_unknown_fields: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the base, and then of the adapter."""
    with in_peft(source, base, allow_unknown_fields) as (model, folder):
        base_scores = _scores(model, completions, probe)
        resize_for(model, source)
        return base_scores, _scores(PeftModel.from_pretrained(model, folder), completions, probe)


@contextmanager
def in_peft(
    source: AdapterSource, base: ModelIdentity, allow_unknown_fields: bool, model_class: Any = None, **options: Any
) -> Iterator[tuple[Any, Path]]:
    """The base in transformers, and a folder from which PEFT reads the adapter. A failure inside is PEFT's.

    `model_class` is by default the one that generates.
    """
    repository = Repository(base.name, AdapterError, base.revision)
    repository.file("config.json")  # which pins a hub id to the commit that is in the cache
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if source.weights_path and _peft_reads_it(source):
            folder = source.weights_path.parent  # so that our reader is under test too
        else:
            convert(source, folder, allow_unknown_fields, base.name)
        try:
            with without_load_report():
                model = _open_base(repository, base, model_class, options)
            yield model, _with_names_of(model, source, folder, Path(scratch), allow_unknown_fields, base)
        except Exception as error:
            raise AdapterError(f"lorakit runs this adapter, but PEFT does not: {first_line(error)}.") from error


def _with_names_of(
    model: Any, source: AdapterSource, folder: Path, scratch: Path, allow_unknown_fields: bool, base: ModelIdentity
) -> Path:
    """`folder`, or a copy if the adapter was trained through another class."""
    config = source.config(allow_unknown_fields)
    saved = sort_keys(source.shapes(), config)
    names = ClassNames.of(model)
    if all(names.rename(module.name) == module.name for module in saved):
        return folder
    if folder != scratch:
        convert(source, scratch, allow_unknown_fields, base.name)
    names.rewrite(scratch, saved, config)
    return scratch


def _open_base(repository: Repository, base: ModelIdentity, model_class: Any, options: dict[str, Any]) -> Any:
    """A quantised one gets its weights from our importers. The formats' own libraries may be absent, and
    where they are not, some round activations or compute in 16 bits.
    """
    options = options | {"dtype": torch.float32, "attn_implementation": "eager"}
    config = read_config(repository)
    model_class = model_class or towers.model_class(config)
    weight_format = choose_format(repository, config, base.quantize)
    if weight_format is None:
        return repository.open_as(model_class, **options)
    if "num_labels" in options:
        config.num_labels = options.pop("num_labels")
    model, _ = load_quantized(model_class, repository, config, weight_format, torch.device("cpu"), **options)
    widen_for_peft(model)
    return model


def _peft_reads_it(source: AdapterSource) -> bool:
    """Whether PEFT, given the folder, would take these very weights and find their keys."""
    assert source.weights_path is not None
    has_safetensors = source.weights_path.with_name(WEIGHTS_FILE).exists()
    if source.rewrites or source.weights_path.name != (WEIGHTS_FILE if has_safetensors else PICKLE_FILE):
        return False
    modules = sort_keys(source.shapes(), source.config(allow_unknown_fields=True))
    return not any(module.is_renamed for module in modules)


def resize_for(model: Any, source: AdapterSource) -> None:
    """PEFT leaves it to its caller to make room for added tokens."""
    embedding = model.get_input_embeddings()
    table = next(name for name, module in model.named_modules() if module is embedding)
    config = source.config(allow_unknown_fields=True)
    shapes = source.shapes()
    rows = len(embedding.weight)
    for module in sort_keys(shapes, config):
        if plain_name(module.name).endswith(plain_name(table)) and "weight" in module.keys:
            rows = shapes[module.keys["weight"]][0]
    for tokens in config.trainable_tokens.values():
        rows = max(rows, max(tokens, default=0) + 1)
    if rows != len(embedding.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def _scores(model: Any, completions: list[Completion], probe: ProbeImage | None) -> torch.Tensor:
    model.eval()
    sequences = [completion.prompt_token_ids + completion.token_ids for completion in completions]
    return torch.cat([_sequence_scores(model, tokens, probe) for tokens in sequences])


@torch.no_grad()
def _sequence_scores(model: Any, tokens: list[int], probe: ProbeImage | None) -> torch.Tensor:
    """Of each token after the first. NaN from the first token on that this model does not have."""
    rows = len(model.get_input_embeddings().weight)
    known = next((place for place, token in enumerate(tokens) if token >= rows), len(tokens))
    scores = torch.full((len(tokens) - 1,), torch.nan)
    if known < 2:
        return scores
    ids = torch.tensor(tokens[:known], dtype=torch.long)
    inputs = ids[None, :-1]
    image_inputs = probe.inputs(inputs) if probe else {}
    logprobs = model(input_ids=inputs, use_cache=False, **image_inputs).logits[0].log_softmax(-1)
    # Mllama's image token is in the embedding but not in the head. Its score is not used.
    targets = ids[1:, None].clamp(max=logprobs.shape[1] - 1)
    scores[: known - 1] = logprobs.gather(1, targets)[:, 0]
    return scores
