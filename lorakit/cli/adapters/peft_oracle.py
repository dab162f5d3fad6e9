"""The log-probabilities that transformers and PEFT give to tokens that lorakit has scored."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

from lorakit.base.errors import AdapterError, first_line
from lorakit.base.hub import Repository
from lorakit.cli.adapters.probe_image import ProbeImage
from lorakit.lora.conversion import convert
from lorakit.lora.source import PICKLE_FILE, WEIGHTS_FILE, AdapterSource
from lorakit.results import Completion


def peft_scores(
    source: AdapterSource,
    name: str,
    completions: list[Completion],
    probe: ProbeImage | None,
    allow_unknown_fields: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the base, and then of the adapter."""
    repository = Repository(name, AdapterError)
    repository.file("config.json")  # which pins a hub id to the commit that is in the cache
    where = {"revision": repository.revision, "subfolder": repository.subfolder}
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = _folder_for_peft(source, Path(scratch), allow_unknown_fields)
        try:
            model = (AutoModelForImageTextToText if probe else AutoModelForCausalLM).from_pretrained(
                repository.location, dtype=torch.float32, attn_implementation="eager", **where
            )
            base = _scores(model, completions, probe)
            _resize_for(model, source)
            return base, _scores(PeftModel.from_pretrained(model, folder), completions, probe)
        except Exception as error:
            raise AdapterError(f"lorakit runs this adapter, but PEFT does not: {first_line(error)}.") from error


def _folder_for_peft(source: AdapterSource, scratch: Path, allow_unknown_fields: bool) -> Path:
    """Where PEFT would read these very weights itself, it must, so that our reader is under test too."""
    assert source.weights_path is not None
    folder = source.weights_path.parent
    if source.weights_path.name == (WEIGHTS_FILE if (folder / WEIGHTS_FILE).exists() else PICKLE_FILE):
        return folder
    convert(source, scratch, allow_unknown_fields)
    return scratch


def _resize_for(model: Any, source: AdapterSource) -> None:
    """PEFT leaves it to its caller to make room for added tokens."""
    table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    saved = (shape for key, shape in source.shapes().items() if f"{table}." in key and key.endswith("weight"))
    trained = (token + 1 for tokens in source.config(True).trainable_tokens.values() for token in tokens)
    rows = len(model.get_input_embeddings().weight)
    if (size := max([next(saved, [rows])[0], *trained])) != rows:
        model.resize_token_embeddings(size, mean_resizing=False)


@torch.no_grad()
def _scores(model: Any, completions: list[Completion], probe: ProbeImage | None) -> torch.Tensor:
    """NaN from the first token on that this model does not have."""
    scores, size = [], len(model.get_input_embeddings().weight)
    for completion in completions:
        tokens = completion.prompt_token_ids + completion.token_ids
        known = next((place for place, token in enumerate(tokens) if token >= size), len(tokens))
        ids = torch.tensor(tokens[:known], dtype=torch.long)
        row = torch.full((len(tokens) - 1,), torch.nan)
        if known > 1:
            image = probe.inputs(ids[None, :-1]) if probe else {}
            logprobs = model.eval()(input_ids=ids[None, :-1], **image).logits[0].log_softmax(-1)
            row[: known - 1] = logprobs.gather(1, ids[1:, None].clamp(max=logprobs.shape[1] - 1))[:, 0]
        scores.append(row)
    return torch.cat(scores)
