"""Runs a classifier or an embedding adapter in lorakit and in PEFT on the same tokens, and compares the results."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModel, AutoModelForSequenceClassification

from lorakit.base.hub import ModelIdentity
from lorakit.base.task_settings import POOLING_MODES
from lorakit.cli.adapters.peft_oracle import in_peft, resize_for
from lorakit.engine.core import EngineCore
from lorakit.lora.keys import sort_keys
from lorakit.lora.source import AdapterSource
from lorakit.lora.tasks.classifier import ClassifierHead
from lorakit.text.encoding import tokenize

# The tokens that an adapter trains go in after so many of a text's own.
_INSERTION_POINT = 4


@dataclass(frozen=True)
class TaskProbe:
    """The tokens that both run on. Each side gives one flat tensor: all the logits, or all the embeddings."""

    adapter: str
    token_lists: list[list[int]]
    head: ClassifierHead | None  # None for embeddings
    decoder_prefix: str  # before the names of the layers, in a model that has a head

    @classmethod
    def of(cls, core: EngineCore, adapter: str, prompts: list[str], inserted: list[int]) -> "TaskProbe":
        capabilities = core.capabilities(adapter)
        tokenizer = core.intake.chat_tokenizer_of(adapter).tokenizer
        token_lists = []
        for prompt in prompts:
            tokens = list(tokenize(tokenizer, prompt, add_special_tokens=True)["input_ids"])
            tokens[_INSERTION_POINT:_INSERTION_POINT] = inserted
            token_lists.append(tokens[: capabilities.pooling.max_tokens])
        head = capabilities.head
        pad_token = head.pad_token if head else None
        if pad_token is not None and 0 <= pad_token < core.model.modules.vocabulary_size:
            token_lists.append([*token_lists[0], pad_token])  # which must be passed over
        return cls(adapter, token_lists, head, core.model.modules.embedding.partition(".")[0])

    def in_lorakit(self, core: EngineCore) -> torch.Tensor:
        settings: dict[str, Any] = {"adapter": self.adapter}
        if self.head:
            return torch.tensor([result.logits for result in core.classify(self.token_lists, settings)]).flatten()
        settings["dimensions"] = core.model.modules.hidden_size
        arrays = [core.embed(self.token_lists, settings | {"pooling": mode}) for mode in POOLING_MODES]
        return _comparable(torch.cat([torch.from_numpy(array) for array in arrays]))

    def in_peft(
        self, source: AdapterSource, base: ModelIdentity, allow_unknown_fields: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the base, under the adapter's head if it has one, and then of the adapter."""
        options: dict[str, Any] = {}
        if self.head:
            options = {"num_labels": len(self.head.labels), "ignore_mismatched_sizes": True}
        with in_peft(source, base, allow_unknown_fields, self._model_class(source), **options) as (model, folder):
            resize_for(model, source)
            if self.head:
                model.config.get_text_config().pad_token_id = self.head.pad_token
            without_lora = self._without_lora(model)
            return without_lora, self._outputs(PeftModel.from_pretrained(model, folder))

    def _model_class(self, source: AdapterSource) -> Any:
        """The kind of model that the adapter was trained in, or None for the one that generates."""
        if self.head:
            return AutoModelForSequenceClassification
        modules = sort_keys(source.shapes(), source.config(allow_unknown_fields=True))
        has_prefix = any(module.name.startswith(f"{self.decoder_prefix}.") for module in modules)
        return None if has_prefix else AutoModel

    def _without_lora(self, model: Any) -> torch.Tensor:
        if self.head is None:
            return self._outputs(model)
        # The model's own head is put back, so that PEFT's reading of the saved one is under test too.
        own_weight = model.score.weight
        model.score.weight = torch.nn.Parameter(torch.from_numpy(self.head.weight))
        outputs = self._outputs(model)
        model.score.weight = own_weight
        return outputs

    @torch.no_grad()
    def _outputs(self, model: Any) -> torch.Tensor:
        model.eval()
        inputs = [torch.tensor([tokens]) for tokens in self.token_lists]
        if self.head:
            return torch.cat([model(input_ids=ids).logits[0] for ids in inputs])
        states = [model(input_ids=ids, output_hidden_states=True).hidden_states[-1][0] for ids in inputs]
        by_mode = {"last": [each[-1] for each in states], "mean": [each.mean(0) for each in states]}
        vectors = torch.stack([vector for mode in POOLING_MODES for vector in by_mode[mode]])
        return _comparable(torch.nn.functional.normalize(vectors))


def _comparable(unit_vectors: torch.Tensor) -> torch.Tensor:
    """With values of about 1, as logits have. A wide model's small ones would pass any tolerance."""
    return unit_vectors.flatten() * math.sqrt(unit_vectors.shape[1])
