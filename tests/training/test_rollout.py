"""`rollout_func` in TRL's own GRPOTrainer."""

import pytest
import tiny
import tiny_vision
import torch

import lorakit
from lorakit import LorakitError
from lorakit.training import rollout_func

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'", "ignore::UserWarning:torch")

CHATS = [[{"role": "user", "content": text}] for text in ("The quick fox", "a </s> dog")]
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def variety(completion_ids, **columns):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def make_trainer(model, folder, rollout, rows=None, processor=None, **config):
    defaults = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6, "max_steps": 2}
    return trl.GRPOTrainer(
        tiny.make_tuned(model),
        variety,
        trl.GRPOConfig(str(folder), learning_rate=0.02, **QUIET | defaults | config),
        datasets.Dataset.from_dict(rows or {"prompt": CHATS}),
        processing_class=processor or tiny.make_tokenizer(),
        rollout_func=rollout,
    )


@torch.no_grad()
def gap(output, model, temperature, **inputs):
    gaps = []
    for prompt, answer, logprobs in zip(*output.values(), strict=True):
        logits = model(input_ids=torch.tensor([prompt + answer]), **inputs).logits[0, len(prompt) - 1 : -1]
        expected = (logits / temperature).log_softmax(-1)[range(len(answer)), answer]
        gaps.append(float((expected - torch.tensor(logprobs)).abs().max()))
    return max(gaps)


def test_each_step_samples_from_that_steps_weights(engine, model, tmp_path):
    rollout = lorakit.training.rollout_func(engine)
    versions = []

    def checked(prompts, trainer):
        output = rollout(prompts, trainer)
        assert output["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert gap(output, trainer.model, 0.7) < 1e-3 < 0.05 < gap(output, trainer.model, 1)
        assert len(set(map(tuple, output["completion_ids"]))) == len(prompts) == 8
        versions.append(engine.generate("Hi", adapter="policy", max_tokens=1).adapter_version)
        return output

    make_trainer(model, tmp_path, checked, temperature=0.7).train()
    assert len(set(versions)) == 2


def test_noise_follows_the_seed_and_is_new_in_each_call(engine, model, tmp_path):
    trainer = make_trainer(model, tmp_path, None)
    prompts = ["The quick"] * 4
    rollout = rollout_func(engine)
    first = rollout(prompts, trainer)
    assert first["prompt_ids"] == [tiny.make_tokenizer().encode("The quick")] * 4
    assert rollout(prompts, trainer) != first == rollout_func(engine)(prompts, trainer)
    trainer.args.seed += 1
    assert rollout_func(engine)(prompts, trainer) != first


@pytest.mark.parametrize("name", ["temperature", "max_tokens", "seed"])
def test_a_setting_of_none_keeps_the_trainers(engine, model, tmp_path, name):
    trainer = make_trainer(model, tmp_path, None)
    expected = rollout_func(engine)(CHATS, trainer)
    assert rollout_func(engine, **{name: None})(CHATS, trainer) == expected
    trainer.args.generation_kwargs = {"temperature": None, "seed": None}
    assert rollout_func(engine)(CHATS, trainer) == expected


@pytest.mark.parametrize("prompt", ["The quick", "<s>The quick"])
def test_a_prompt_has_one_first_token_as_in_the_trainer(engine, model, tmp_path, prompt):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_bos_token = True
    trainer = make_trainer(model, tmp_path, None, processor=tokenizer)
    (tokens,) = rollout_func(engine)([prompt], trainer)["prompt_ids"]
    assert [tokens] == trainer._tokenize_prompts([prompt])[0]
    assert tokens.count(tokenizer.bos_token_id) == 1


def test_the_trainers_settings_are_followed_or_refused(engine, model, tmp_path):
    trainer = make_trainer(model, tmp_path, None, top_k=1)
    rollout = rollout_func(engine)
    greedy = rollout(CHATS[:1], trainer)
    assert greedy["completion_ids"] == [engine.chat(CHATS[0], adapter="plain", max_tokens=6).token_ids]
    first, second, *_ = greedy["completion_ids"][0]
    trainer.eos_token_ids = [tiny.END, second]
    assert rollout(CHATS[:1], trainer)["completion_ids"] == [[first, second]]
    trainer.args.generation_kwargs = {"max_new_tokens": 1, "suppress_tokens": [first]}
    ((other,),) = rollout(CHATS[:1], trainer)["completion_ids"]
    assert other != first
    assert rollout_func(engine, logit_bias={9: 100})(CHATS[:1], trainer)["completion_ids"] == [[9]]

    trainer.args.generation_kwargs = {"num_beams": 2}
    with pytest.raises(LorakitError, match="generation_kwargs has num_beams"):
        rollout(CHATS, trainer)
    trainer.tools = [variety]
    with pytest.raises(LorakitError, match="tools"):
        rollout(CHATS, trainer)
    with pytest.raises(LorakitError, match="temperature"):
        rollout_func(engine, temprature=1)


def test_prompts_with_images(make_engine, tiled, tmp_path):
    rollout = rollout_func(make_engine(tiled.folder))
    outputs = []

    def checked(prompts, trainer):
        outputs.append(rollout(prompts, trainer))
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        assert outputs[0]["prompt_ids"] == prompt_ids
        pixels = processor.image_processor(images[:1], return_tensors="pt")["pixel_values"]
        assert gap(outputs[0], trainer.model, 1, pixel_values=pixels) < 0.05  # the image token's share is withheld
        assert rollout(CHATS, trainer)["prompt_ids"] == trainer._tokenize_prompts(CHATS)[0]
        return outputs[0]

    rows = {"prompt": CHATS[:1] * 2, "image": [tiny_vision.picture(0)] * 2}
    processor = type(tiled.processor).from_pretrained(tiled.folder)
    make_trainer(tiled.oracle(), tmp_path, checked, rows, processor, max_steps=1).train()
    assert len(outputs) == 1
