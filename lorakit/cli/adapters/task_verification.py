"""Runs a classifier or an embedding adapter in lorakit and in PEFT on the same tokens, and compares the results."""

import math
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModel, AutoModelForSequenceClassification

from lorakit.base.hub import ModelIdentity
from lorakit.base.task_settings import POOLING_MODES
from lorakit.cli.adapters.peft_oracle import in_peft, resize_for
from lorakit.cli.adapters.probe_tokens import with_adapter_tokens
from lorakit.engine.core import EngineCore
from lorakit.lora.config import AdapterConfig
from lorakit.lora.keys import sort_keys
from lorakit.lora.source import AdapterSource
from lorakit.text.encoding import tokenize


class TaskProbe:
    """Making one runs it in lorakit. `outputs` is one flat tensor: all the logits, or all the embeddings."""

    def __init__(self, core: EngineCore, adapter: str, prompts: list[str], config: AdapterConfig) -> None:
        capabilities = core.capabilities(adapter)
        self._adapter = adapter
        self._head = capabilities.head  # None for embeddings
        # Before the names of the layers, in a model that has a head.
        self._decoder_prefix = core.model.modules.embedding.partition(".")[0]

        tokenizer = core.intake.chat_tokenizer_of(adapter).tokenizer
        self._token_lists = []
        for prompt in prompts:
            tokens = tokenize(tokenizer, prompt, add_special_tokens=True)["input_ids"]
            self._token_lists.append(with_adapter_tokens(tokens, config)[: capabilities.pooling.max_tokens])
        pad_token = self._head.pad_token if self._head else None
        if pad_token is not None and 0 <= pad_token < core.model.modules.vocabulary_size:
            self._token_lists.append([*self._token_lists[0], pad_token])  # which must be passed over
        self.outputs = self._in_lorakit(core)

    def run_again(self, core: EngineCore) -> tuple[torch.Tensor, dict[str, float]]:
        """The outputs on another engine. A task has no further figures to report."""
        return self._in_lorakit(core), {}

    def _in_lorakit(self, core: EngineCore) -> torch.Tensor:
        settings: dict[str, Any] = {"adapter": self._adapter}
        if self._head:
            return torch.tensor([result.logits for result in core.classify(self._token_lists, settings)]).flatten()
        settings["dimensions"] = core.model.modules.hidden_size
        arrays = [core.embed(self._token_lists, settings | {"pooling": mode}) for mode in POOLING_MODES]
        return _comparable(torch.cat([torch.from_numpy(array) for array in arrays]))

    def in_peft(
        self, source: AdapterSource, base: ModelIdentity, allow_unknown_fields: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the base, under the adapter's head if it has one, and then of the adapter."""
        options: dict[str, Any] = {}
        if self._head:
            options = {"num_labels": len(self._head.labels), "ignore_mismatched_sizes": True}
        with in_peft(source, base, allow_unknown_fields, self._model_class(source), **options) as (model, folder):
            resize_for(model, source)
            if self._head:
                model.config.get_text_config().pad_token_id = self._head.pad_token
            without_lora = self._without_lora(model)
            return without_lora, self._in_transformers(PeftModel.from_pretrained(model, folder))

    def _model_class(self, source: AdapterSource) -> Any:
        """The kind of model that the adapter was trained in, or None for the one that generates."""
        if self._head:
            return AutoModelForSequenceClassification
        modules = sort_keys(source.shapes(), source.config(allow_unknown_fields=True))
        has_prefix = any(module.name.startswith(f"{self._decoder_prefix}.") for module in modules)
        return None if has_prefix else AutoModel

    def _without_lora(self, model: Any) -> torch.Tensor:
        if self._head is None:
            return self._in_transformers(model)
        # The model's own head is put back, so that PEFT's reading of the saved one is under test too.
        own_weight = model.score.weight
        model.score.weight = torch.nn.Parameter(torch.from_numpy(self._head.weight))
        outputs = self._in_transformers(model)
        model.score.weight = own_weight
        return outputs

    @torch.no_grad()
    def _in_transformers(self, model: Any) -> torch.Tensor:
        model.eval()
        inputs = [torch.tensor([tokens]) for tokens in self._token_lists]
        if self._head:
            return torch.cat([model(input_ids=ids).logits[0] for ids in inputs])
        states = [model(input_ids=ids, output_hidden_states=True).hidden_states[-1][0] for ids in inputs]
        by_mode = {"last": [each[-1] for each in states], "mean": [each.mean(0) for each in states]}
        vectors = torch.stack([vector for mode in POOLING_MODES for vector in by_mode[mode]])
        return _comparable(torch.nn.functional.normalize(vectors))


def _comparable(unit_vectors: torch.Tensor) -> torch.Tensor:
    """With values of about 1, as logits have. A wide model's small ones would pass any tolerance."""
    return unit_vectors.flatten() * math.sqrt(unit_vectors.shape[1])
