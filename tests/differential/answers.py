"""What each request of a case should get: its answer alone on a cold engine, and PEFT's."""

from dataclasses import dataclass

import numpy as np
import tiny
import torch
from differential.cases import INVOCATION
from tiny_vision import picture

PICTURES = [picture(1), picture(2), picture(3, (20, 44))]  # two of one size, which fill the same tokens
TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.1  # for the median. Rounding can choose another expert, which moves a few scores far
_OF_AN_ANSWER = ("token_ids", "text", "finish_reason", "error", "logprobs", "top_logprobs", "prompt_logprobs")


@dataclass
class Question:
    """An `Ask` as an engine takes it, with the cold engine's result for each of its `n` copies."""

    prompt: str | list[int]
    settings: dict
    first_text: str  # of a chat's first turn, which has its images
    prompt_tokens: list[int]
    results: list[dict]

    @property
    def length(self):
        return len(self.prompt_tokens) + self.settings.get("max_tokens", 0)


def prepare(engine, task, prompt, settings):
    """A call that is not submitted yet. Unlike `classify` and `embed`, it can be left running."""
    if task in ("classify", "embed"):
        return engine._core.prepare_task(task, [prompt], settings)
    return engine._core.prepare(prompt, settings, chat=False)


def essence(task, result):
    """What must not depend on how a request is run."""
    if task == "classify":
        return {"logits": result.logits}
    if task == "embed":
        return {"vector": result.tolist()}
    return {name: getattr(result, name) for name in _OF_AN_ANSWER}


def ask_alone(case, base):
    """A `Question` for each of the case's asks."""
    engine = base.cold_engine(case)
    questions = []
    for ask in case.asks:
        text = "".join(map(str, ask.prompt))
        if ask.follows is None:
            prompt = first_text = f"<s>{text}" if ask.images else text
        else:
            earlier = questions[ask.follows]
            first_text = earlier.first_text
            new_tokens = base.tokenizer.encode(text, add_special_tokens=False)
            prompt = earlier.prompt_tokens + earlier.results[0]["token_ids"] + new_tokens
        settings = ask.settings | ({"images": [PICTURES[index] for index in ask.images]} if ask.images else {})
        if ask.task == "generate":
            settings["logit_bias"] = settings.get("logit_bias", {}) | dict.fromkeys(_unsayable(base), -100)
        alone = settings | {"adapter": ask.kind}
        (sequence, *_) = prepare(engine, ask.task, prompt, alone).sequences
        results = [_run_alone(engine, ask.task, prompt, each) for each in _copies(alone)]
        assert not any(result.get("error") for result in results), results
        questions.append(Question(prompt, settings, first_text, sequence.tokens, results))
    return questions


def _unsayable(base):
    """PEFT would take an invocation in the answer for the prompt's, and an image's token for an image."""
    invocation = base.tokenizer.encode(INVOCATION, add_special_tokens=False)
    return [invocation[0], *range(tiny.VOCABULARY, base.vocabulary_size)]


def _copies(settings):
    if "n" not in settings:
        return [settings]
    return [settings | {"n": None, "seed": settings["seed"] + copy} for copy in range(settings["n"])]


def _run_alone(engine, task, prompt, settings):
    engine.clear_cache()
    if task in ("classify", "embed"):
        return essence(task, getattr(engine, task)([prompt], **settings)[0])
    return essence(task, engine.generate(prompt, **settings))


def check_equal(ask, found, expected, is_exact):
    for name, value in found.items():
        if not (value == expected[name] if is_exact else _is_close(value, expected[name])):
            raise AssertionError(f"Request {ask.number} has the {name}\n  {value}\nand alone\n  {expected[name]}")


def _is_close(found, expected):
    if isinstance(found, float) and isinstance(expected, float):
        return found == expected or abs(found - expected) < TOLERANCE
    if isinstance(found, dict) and isinstance(expected, dict):  # the likeliest tokens, of which two may tie
        return _is_close(sorted(found.values()), sorted(expected.values()))
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(_is_close, found, expected))
    return found == expected


def has_oracle(case, ask, question):
    """Whether PEFT can be given the same weights, or for rounded ones, whether there are enough scores to average."""
    if case.checkpoint or case.weights["quantize"] == "nf4-experts" or isinstance(ask.kind, dict):
        return False
    if "logprobs_mode" in ask.settings:
        return False
    return case.weights["dtype"] == "float32" or (ask.task == "score" and len(question.prompt_tokens) > 16)


@torch.no_grad()
def check_against_peft(case, base, ask, question):
    found = question.results[0]
    tokens = question.prompt_tokens + found.get("token_ids", [])
    model = base.oracle(ask.kind, case.weights["quantize"] == "nf4")
    hidden = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0])):
        logprobs = model(**_inputs(base, question, tokens), use_cache=False).logits[0].log_softmax(-1)

    if ask.task == "classify":
        ours, theirs = found["logits"], model.score(hidden[0][-1])
    elif ask.task == "embed":
        pooled = hidden[0].mean(0) if ask.settings["pooling"] == "mean" else hidden[0][-1]
        ours, theirs = found["vector"], pooled / pooled.norm()
    else:
        scores = (found["prompt_logprobs"] or [None] * len(question.prompt_tokens)) + (found["logprobs"] or [])
        scored = [position for position, score in enumerate(scores) if score is not None]
        ours = [scores[position] for position in scored]
        theirs = [logprobs[position - 1, tokens[position]] for position in scored]
    errors = np.abs(np.array(ours) - np.array([float(each) for each in theirs]))
    is_rounded = case.weights["dtype"] != "float32"
    distance = np.median(errors) if is_rounded else errors.max()
    if not distance < (ROUNDED_TOLERANCE if is_rounded else TOLERANCE):
        raise AssertionError(f"Request {ask.number} is {distance} away from PEFT.")


def _inputs(base, question, tokens):
    inputs = {}
    if "images" in question.settings:
        inputs = dict(
            base.processor(text=question.first_text, images=[question.settings["images"]], return_tensors="pt")
        )
        first_turn = inputs["input_ids"][0].tolist()
        assert first_turn == tokens[: len(first_turn)]
        # All that follows is text, like the first turn's last token.
        for name in {"attention_mask", "cross_attention_mask", "mm_token_type_ids", "token_type_ids"} & set(inputs):
            inputs[name] = torch.cat([inputs[name], *[inputs[name][:, -1:]] * (len(tokens) - len(first_turn))], dim=1)
    return inputs | {"input_ids": torch.tensor([tokens])}
