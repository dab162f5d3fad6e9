"""Runs an adapter that generates in lorakit and in PEFT, and gives both sides' log-probabilities of the same tokens."""

from typing import Any

import torch

from lorakit.base.errors import AdapterError
from lorakit.base.hub import ModelIdentity
from lorakit.base.settings import DefaultLimit, Request
from lorakit.cli.adapters.peft_oracle import peft_scores
from lorakit.cli.adapters.probe_image import ProbeImage
from lorakit.cli.adapters.probe_tokens import with_adapter_tokens
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import complete
from lorakit.lora.config import AdapterConfig
from lorakit.lora.source import AdapterSource
from lorakit.results import Completion

_NEW_TOKENS = DefaultLimit(16)


class GenerationProbe:
    """Making one runs it in lorakit. `outputs` has the score of each token of the prompts and of their answers."""

    def __init__(self, core: EngineCore, adapter: str, prompts: list[str], config: AdapterConfig) -> None:
        self._adapter = adapter
        self._image = ProbeImage(core.model.vision) if core.model.vision else None
        self._completions = self._answer(core, prompts, config)
        self.outputs = _scores(self._completions)

    def in_peft(
        self, source: AdapterSource, base: ModelIdentity, allow_unknown_fields: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the base, and then of the adapter."""
        return peft_scores(source, base, self._completions, self._image, allow_unknown_fields)

    def run_again(self, core: EngineCore) -> tuple[torch.Tensor, dict[str, float]]:
        """The scores of the same tokens on another engine, and how often its likeliest token is the same."""
        requests = []
        for completion in self._completions:
            ids = completion.prompt_token_ids + completion.token_ids
            image = self._image.image if self._image and self._image.token in ids else None
            requests.append(Request(ids, images=image))
        again = self._generate(core, requests, max_tokens=0, prompt_logprobs=True, top_logprobs=1)
        is_same = _likeliest_tokens(self._completions) == _likeliest_tokens(again)
        return _scores(again), {"same_likeliest_token": int(is_same.sum()) / len(is_same)}

    def _answer(self, core: EngineCore, prompts: list[str], config: AdapterConfig) -> list[Completion]:
        requests = [Request(prompt) for prompt in prompts]
        # PEFT would start an activated LoRA again at an invocation in the answer, and look for a second image.
        banned = list(config.invocation[:1])
        if self._image:
            requests.append(Request(self._image.prompt, images=self._image.image))
            banned += self._image.banned_tokens

        extended = []
        for request, tokenized in zip(requests, self._generate(core, requests, max_tokens=1), strict=True):
            ids = with_adapter_tokens(tokenized.prompt_token_ids, config)
            extended.append(Request(ids, **request.settings))
        return self._generate(
            core,
            extended,
            max_tokens=_NEW_TOKENS,
            top_logprobs=1,
            prompt_logprobs=True,
            ignore_eos=True,
            logit_bias=dict.fromkeys(banned, -1e9),
        )

    def _generate(self, core: EngineCore, requests: list[Request], **settings: Any) -> list[Completion]:
        completions = complete(core.prepare(requests, {"adapter": self._adapter, **settings}, chat=False))
        assert isinstance(completions, list)
        for completion in completions:
            if completion.error:  # a batch keeps its failures
                raise AdapterError(completion.error)
        return completions


def _scores(completions: list[Completion]) -> torch.Tensor:
    scores: list[float | None] = []
    for completion in completions:
        scores += (completion.prompt_logprobs or [])[1:]
        scores += completion.logprobs or []
    return torch.tensor([torch.nan if score is None else score for score in scores])


def _likeliest_tokens(completions: list[Completion]) -> torch.Tensor:
    tokens = []
    for completion in completions:
        rankings = [*(completion.prompt_top_logprobs or []), *(completion.top_logprobs or [])]
        tokens += [next(iter(ranking)) for ranking in rankings if ranking]
    return torch.tensor(tokens)
