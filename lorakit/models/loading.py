"""Opens a base model: its config, its tokenizer, its end tokens and its weights."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from lorakit.batch import Batch
from lorakit.config import EngineOptions, Source
from lorakit.errors import AdapterError, ModelError, OptionError, first_line, warn
from lorakit.hub import Repository
from lorakit.kernels.backend import Backend, CacheShape, Floats, Quantizing
from lorakit.kernels.choice import choose_backend, reference_backend
from lorakit.lora.base import Modules, plain_name
from lorakit.lora.files import read_json
from lorakit.lora.language import Language, saved_template, token_set
from lorakit.models import families, rope
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.decoder import Decoder
from lorakit.models.spec import ModelSpec

if TYPE_CHECKING:
    from lorakit.models.vision.vision import Vision


class AnyDecoder(Protocol):
    """Ours, or transformers' layers made to look like it."""

    cache_shape: CacheShape
    modules: Modules
    weight_bytes: int

    @property
    def backend(self) -> Backend: ...

    def forward(self, batch: Batch, cache: Any) -> Floats: ...


@dataclass(frozen=True)
class Model:
    name: str
    config: Any
    decoder: AnyDecoder
    language: Language
    lengths: rope.Lengths
    vision: "Vision | None" = None

    @property
    def modules(self) -> Modules:
        return self.vision.modules if self.vision else self.decoder.modules


def load_model(source: Source, options: EngineOptions) -> Model:
    """The cheap checks come first, so that a model which cannot run is refused before its download."""
    repository = Repository(source, ModelError, options.revision)
    whole = _read_config(repository)
    config = whole.get_text_config()
    obstacle = families.obstacle_to_decoder(config)
    if obstacle and options.backend in ("cpu", "cuda"):
        raise OptionError(f"backend={options.backend!r} cannot be used: {obstacle}.")
    if obstacle and options.quantize:
        raise OptionError(f"quantize cannot be used: {obstacle}.")
    lengths = _lengths(config, options.max_model_len, is_foreign=obstacle is not None)
    tokenizer = _read_tokenizer(repository, whole)
    language = Language(tokenizer, None, _end_tokens(repository, config, tokenizer))
    if whole is not config:
        return _load_with_vision(repository, whole, language, lengths, options)
    checkpoint = Checkpoint(repository)
    decoder: AnyDecoder
    if obstacle:
        decoder = _load_foreign(repository, config, checkpoint, options)
        warn(f"{repository.name} runs on transformers' own layers, which is slower: {obstacle}.")
    else:
        decoder = _load_decoder(families.spec_from_config(config), checkpoint, options)
    return Model(repository.name, config, decoder, language, lengths)


def _lengths(config: Any, wanted: int | None, is_foreign: bool) -> rope.Lengths:
    lengths = rope.lengths(config)
    if is_foreign:  # its layers would switch RoPE for a whole batch at once
        lengths = rope.Lengths(lengths.short_rope or lengths.context)
    if (wanted or 0) > lengths.context:
        raise OptionError(f"max_model_len is {wanted}, but the model's context is {lengths.context} tokens.")
    return replace(lengths, context=wanted or lengths.context)


def _load_decoder(spec: ModelSpec, checkpoint: Checkpoint, options: EngineOptions) -> Decoder:
    backend = choose_backend(options, checkpoint.main_dtype)
    if options.quantize and not isinstance(backend, Quantizing):
        raise OptionError(f"quantize needs the compiled CPU backend, and this is the {backend.name} one. Leave it out.")
    return Decoder(replace(spec, quantized=bool(options.quantize)), checkpoint, backend)


def _load_with_vision(
    repository: Repository, config: Any, language: Language, lengths: rope.Lengths, options: EngineOptions
) -> Model:
    # transformers' model code takes seconds to import, which a text model should not pay.
    from lorakit.models.vision.vision import Vision, read_family

    family = read_family(repository, config, language.tokenizer, options.max_image_tiles)
    # The processor's template is the one that knows images. The tokenizer's may be another, or missing.
    language = replace(language, has_images=True, unused_template=language.tokenizer.chat_template)
    language.tokenizer.chat_template = _processor_template(repository) or language.tokenizer.chat_template
    checkpoint, text = Checkpoint(repository, plain_name), config.get_text_config()
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    # The head is the vision model's own, and lacks what Gemma's and Granite's do to the logits.
    spec = replace(families.spec_from_config(text), logit_scale=1.0, logit_cap=0.0)
    decoder = _load_decoder(spec, checkpoint, options)
    return Model(repository.name, config, decoder, language, lengths, Vision(family, config, checkpoint, decoder))


def _processor_template(repository: Repository) -> str | None:
    try:
        path = repository.file("processor_config.json")
        return (read_json(path).get("chat_template") if path else None) or saved_template(repository, {})
    except AdapterError as error:
        raise ModelError(str(error)) from None


def _load_foreign(repository: Repository, config: Any, checkpoint: Checkpoint, options: EngineOptions) -> AnyDecoder:
    # These take seconds to import, which a model on our own decoder should not pay.
    from transformers import AutoModelForCausalLM

    from lorakit.models.foreign import ForeignDecoder

    backend = reference_backend(options, checkpoint.main_dtype)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, config=config, dtype=backend.dtype, attn_implementation="eager", output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:
            raise ModelError(f"it lacks the tensor {min(report['missing_keys'])}. Is it a causal language model?")
        return ForeignDecoder(model, backend)
    except Exception as error:
        raise ModelError(f"{repository.name} cannot run: {first_line(error)}.") from error


def _read_config(repository: Repository) -> Any:
    path = repository.file("config.json")
    if path is None:
        raise ModelError(f"{repository.name} has no config.json, so it is not a transformers model.")
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        raise ModelError(f"{path} cannot be used: {first_line(error)}.") from error
    if reason := _reason_to_refuse(config):
        raise ModelError(f"{repository.name} ({config.model_type}) cannot run: {reason}.")
    return config


def _reason_to_refuse(config: Any) -> str | None:
    if getattr(config, "quantization_config", None):
        return "it is quantised (quantization_config). Use the full model, with quantize='int8' if need be"
    if config.is_encoder_decoder or getattr(config, "use_bidirectional_attention", False):
        return "it is not a causal language model"
    if (text := config.get_text_config()) is not config:
        from lorakit.models.vision.families import FAMILIES

        if config.model_type not in FAMILIES:
            return f"it has parts beside its language model. The vision models that run are {', '.join(FAMILIES)}"
        return families.obstacle_to_decoder(text) or _reason_to_refuse(text)
    if not all(getattr(config, name, None) for name in ("num_attention_heads", "max_position_embeddings")):
        return "it has no ordinary attention over positions, so a paged K/V cache cannot serve it"
    if config.num_attention_heads % (getattr(config, "num_key_value_heads", None) or 1):
        return "num_attention_heads is not a multiple of num_key_value_heads"
    return None


def _read_tokenizer(repository: Repository, config: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = repository.open_as(AutoTokenizer, config=config)
    except Exception as error:
        raise ModelError(f"The tokenizer of {repository.name} cannot be loaded: {first_line(error)}.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes when the files are missing
        raise ModelError(f"{repository.name} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def _end_tokens(repository: Repository, config: Any, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    stated = None
    if path := repository.file("generation_config.json"):
        try:
            stated = json.loads(path.read_bytes()).get("eos_token_id")
        except (OSError, ValueError, AttributeError) as error:
            raise ModelError(f"{path} cannot be read as a JSON object ({first_line(error)}).") from None
    candidates = stated, getattr(config, "eos_token_id", None), tokenizer.eos_token_id
    return next(filter(None, map(token_set, candidates)), frozenset())
