"""Opens a base model: its config, its tokenizer, its end tokens and its weights."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from transformers import AutoConfig

from lorakit.backends.choice import choose_backend, reference_backend
from lorakit.backends.protocol import Backend, CacheShape, Floats, Quantizing
from lorakit.base.batch import Batch
from lorakit.base.errors import ModelError, OptionError, first_line, warn
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions, Source
from lorakit.lora.base import Modules, plain_name
from lorakit.models import families, rope
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.decoder import Decoder
from lorakit.models.spec import ModelSpec
from lorakit.text.loading import load_chat_tokenizer
from lorakit.text.tokenizer import ChatTokenizer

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
    chat_tokenizer: ChatTokenizer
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
    chat_tokenizer = load_chat_tokenizer(repository, whole)
    if whole is not config:
        return _load_with_vision(repository, whole, chat_tokenizer, lengths, options)
    checkpoint = Checkpoint(repository)
    decoder: AnyDecoder
    if obstacle:
        decoder = _load_foreign(repository, config, checkpoint, options)
        warn(f"{repository.name} runs on transformers' own layers, which is slower: {obstacle}.")
    else:
        decoder = _load_decoder(families.spec_from_config(config), checkpoint, options)
    return Model(repository.name, config, decoder, chat_tokenizer, lengths)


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
    repository: Repository, config: Any, chat_tokenizer: ChatTokenizer, lengths: rope.Lengths, options: EngineOptions
) -> Model:
    # transformers' model code takes seconds to import, which a text model should not pay.
    from lorakit.models.vision.vision import Vision, read_family

    family = read_family(repository, config, chat_tokenizer.tokenizer, options.max_image_tiles)
    checkpoint, text = Checkpoint(repository, plain_name), config.get_text_config()
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    # The head is the vision model's own, and lacks what Gemma's and Granite's do to the logits.
    spec = replace(families.spec_from_config(text), logit_scale=1.0, logit_cap=0.0)
    decoder = _load_decoder(spec, checkpoint, options)
    return Model(repository.name, config, decoder, chat_tokenizer, lengths, Vision(family, config, checkpoint, decoder))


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
