"""lorakit against the quantisers themselves, on larger and odder models than the samples. `make test-quantizers`"""

import pytest
import quantizers
import tiny
import tiny_experts
import tiny_tasks
import tiny_vision
import torch
import transformers as hf
from bitsandbytes import functional as bnb
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import save_file

from lorakit import LorakitWarning
from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.models.checkpoint import Checkpoint, StoredModule
from lorakit.models.formats.nf4 import Nf4Quantizer

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on transformers' own layers")
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
KINDS = {
    "lora": {},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head", "embed_tokens", "model.norm"]},
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 2), (3, 7), (64, 64), (101, 72), (73, 101), (1536, 2048)])
def test_nf4_has_the_bits_of_bitsandbytes(tmp_path, shape, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.randn(shape[0], 1).exp()).to(dtype)
    weight[2:3] = 0
    save_file({"one.weight": weight}, tmp_path / "model.safetensors")
    module = StoredModule(Checkpoint(Repository(tmp_path, ModelError)), "one", *shape, dtype)
    packed, state = bnb.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    state.dtype = torch.float32
    expected = bnb.dequantize_4bit(packed, state).reshape(shape)
    assert torch.equal(Nf4Quantizer().read(module).rows(0, shape[0]), expected)


def assert_agrees(engine, name, oracle):
    completion = engine.generate(tiny.TEXT, adapter=name, **tiny.SCORED)
    assert tiny.distance(completion, oracle.eval()) < 1e-3


@pytest.mark.parametrize("name", quantizers.FORMATS)
def test_an_adapter_made_on_the_checkpoint_gives_pefts_answer(make_engine, tmp_path, name):
    library = quantizers.FORMATS[name]
    full = tiny.make_model(tmp_path / "full", "qwen2", torch.float16, **SHAPE)
    library.write(full, tmp_path / name)
    engine = make_engine(tmp_path / name, dtype="float32")
    for kind, config in KINDS.items():
        adapter = tiny.make_adapter(library.oracle(tmp_path / name), tmp_path / kind, **config)
        engine.load_adapter(kind, adapter)
        assert_agrees(engine, kind, PeftModel.from_pretrained(library.oracle(tmp_path / name), adapter))


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gemma3_text", "gpt2", "gpt_neox", "olmo2", "mixtral"])
def test_each_family_is_quantised_and_read_as_transformers_does_it(make_engine, tmp_path, model_type):
    shape = {"hidden_size": 96, "head_dim": 16}  # and an odd number of inputs to the last projection
    if model_type == "mixtral":
        shape["intermediate_size"] = 104  # torch's product for experts needs that
    full = tiny.make_model(tmp_path / "full", model_type, **shape)
    library = quantizers.Bitsandbytes()
    targets = ["q_proj", "o_proj"] if model_type == "mixtral" else "all-linear"
    tuned = tiny.make_tuned(library.open(full, **quantizers.EAGER), target_modules=targets, use_dora=True)
    assert_agrees(make_engine(None, adapters={"a": tuned}), "a", tuned)  # a live model says which base it has
    library.write(full, tmp_path / "saved")
    assert_agrees(make_engine(tmp_path / "saved", adapters={"a": tuned}), "a", tuned)
    with pytest.warns(LorakitWarning, match="quantize='nf4'"):
        make_engine(full, adapters={"a": tuned})


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_qlora_on_experts(make_engine, tmp_path, model_type):
    full = tiny.make_model(tmp_path / "full", model_type, **tiny_experts.CONFIGS[model_type])
    library = quantizers.Bitsandbytes()
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    tuned = tiny.make_tuned(library.open(full, **quantizers.EAGER), **targets)
    assert_agrees(make_engine(None, adapters={"a": tuned}), "a", tuned)
    library.write(full, tmp_path / "saved")
    assert_agrees(make_engine(tmp_path / "saved", adapters={"a": tuned}), "a", tuned)


def test_a_quantised_head_and_a_whole_classifier(make_engine, model, tmp_path):
    library = quantizers.Bitsandbytes(options={"llm_int8_skip_modules": ["q_proj"]})
    library.write(model, tmp_path / "head")
    assert_agrees(make_engine(tmp_path / "head"), None, library.oracle(tmp_path / "head"))

    auto = hf.AutoModelForSequenceClassification
    quantizers.copy_all_but_weights(model, tmp_path / "classifier")
    tiny_tasks.classifier_base(model).save_pretrained(tmp_path / "classifier")
    quantizers.Bitsandbytes().write(tmp_path / "classifier", tmp_path / "narrow", auto)
    tokens = tiny.tokens(9)
    expected = quantizers.Bitsandbytes().oracle(tmp_path / "narrow", auto)(input_ids=torch.tensor([tokens])).logits[0]
    for engine in (make_engine(tmp_path / "narrow"), make_engine(tmp_path / "classifier", quantize="nf4")):
        assert engine.classify([tokens])[0].logits == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("how", ["on the fly", "bitsandbytes", "compressed-tensors"])
def test_vision_models(make_engine, seeing, tmp_path, how):
    auto = hf.AutoModelForImageTextToText
    library = quantizers.Bitsandbytes()
    if how == "compressed-tensors":
        library = quantizers.CompressedTensors({"re:.*(text|language)_model.*_proj": quantizers.integers(4)})
    folder = tmp_path / "narrow"
    library.write(seeing.folder, folder, auto)
    adapter = tiny.make_adapter(library.oracle(folder, auto), tmp_path / "adapter", target_modules="all-linear")
    oracle = tiny_vision.Oracle(folder, seeing.processor)
    oracle.oracle = lambda _: PeftModel.from_pretrained(library.oracle(folder, auto), adapter).eval()

    options = {"source": seeing.folder, "quantize": "nf4"} if how == "on the fly" else {"source": folder}
    engine = make_engine(adapters={"a": adapter}, **options)
    text = f"{seeing.processor.image_token}The quick fox"
    images = [tiny_vision.picture(0)]
    completion = engine.generate(text, images=images, adapter="a", **tiny_vision.scored(seeing))
    assert oracle.distance(completion, text, images) < 1e-3


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_a_qlora_run_on_a_real_model(make_engine, tmp_path):
    torch.manual_seed(0)
    base = prepare_model_for_kbit_training(
        quantizers.Bitsandbytes().open(SMOLLM, **quantizers.EAGER), use_gradient_checkpointing=False
    )
    tuned = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], lr=1e-3)
    ids = hf.AutoTokenizer.from_pretrained(SMOLLM)("SELECT name FROM customers WHERE city = 'Oslo';").input_ids
    for _ in range(4):
        tuned(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned.save_pretrained(tmp_path)

    distances = {}
    for quantize in ("nf4", None):
        engine = make_engine(SMOLLM, adapters={"a": tmp_path}, dtype="float32", quantize=quantize)
        distances[quantize] = tiny.distance(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), tuned.eval())
    print(distances)
    assert distances["nf4"] < 1e-3
    assert distances[None] > 0.1
