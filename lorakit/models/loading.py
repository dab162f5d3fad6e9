"""Opens a base model: its config, its tokenizer, its end tokens and its weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from lorakit.backends.choice import choose_backend
from lorakit.backends.protocol import Backend, CacheLayout, Quantizing, Rows
from lorakit.base.batch import Batch
from lorakit.base.errors import ModelError, OptionError, warn
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions, Source
from lorakit.lora import quantization
from lorakit.lora.base import Modules
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.models import families, rope, towers
from lorakit.models.capabilities import read_model_capabilities, with_decoder_prefix
from lorakit.models.checkpoint import Checkpoint, WeightFormat
from lorakit.models.config import read_config
from lorakit.models.decoder import Decoder
from lorakit.models.formats.nf4 import Nf4Quantizer
from lorakit.models.packing import Packer
from lorakit.models.plan import plan_model
from lorakit.text.loading import load_chat_tokenizer
from lorakit.text.tokenizer import ChatTokenizer

if TYPE_CHECKING:
    from lorakit.models.vision.families.base import VisionFamily
    from lorakit.models.vision.vision import Vision


class AnyDecoder(Protocol):
    """What the engine needs of a `Decoder`, or of transformers' layers made to look like one."""

    cache_layout: CacheLayout
    modules: Modules
    weight_bytes: int

    @property
    def backend(self) -> Backend: ...

    def logits(self, ops: Any, batch: Batch) -> Rows: ...

    def logits_and_hidden(self, ops: Any, batch: Batch) -> tuple[Rows, Rows]: ...


@dataclass(frozen=True)
class Model:
    name: str
    config: Any
    read_tensor: Callable[[str], torch.Tensor | None]  # for `Base`
    decoder: AnyDecoder
    chat_tokenizer: ChatTokenizer
    lengths: rope.Lengths
    capabilities: Capabilities
    quantization: str | None  # the option `quantize`, or how the checkpoint is quantised
    vision: "Vision | None" = None
    obstacle_to_images: str | None = None  # why there is no `vision`
    has_own_cache: bool = False  # transformers', which can be neither shared nor taken back

    @property
    def modules(self) -> Modules:
        return self.vision.modules if self.vision else self.decoder.modules


def load_model(source: Source, options: EngineOptions, is_draft: bool = False) -> Model:
    """The cheap checks come first, so that what cannot run is refused before its download."""
    repository = Repository(source, ModelError, options.revision)
    config = read_config(repository)
    if is_draft and quantization.name_in(config.to_dict()):
        options = replace(options, quantize=None)  # which was meant for the model that it drafts for
    plan = plan_model(repository, config, options)
    chat_tokenizer = load_chat_tokenizer(repository, config)
    vision_family = None
    weight_format = plan.weight_format
    if plan.obstacle_to_images is None:
        vision_family = _read_vision_family(repository, config, chat_tokenizer, options)
        if isinstance(weight_format, Nf4Quantizer):
            skipped = weight_format.skipped | towers.never_quantized(repository, config)
            weight_format = replace(weight_format, skipped=skipped)

    rename = towers.key_renamer(repository, config) if towers.has_towers(config) else with_decoder_prefix
    checkpoint, capabilities = _open_checkpoint(repository, config, rename, weight_format)
    decoder: AnyDecoder
    vision = None
    has_own_cache = False
    read_tensor: Callable[[str], torch.Tensor | None] = checkpoint.reread
    if plan.obstacle:
        # It takes seconds to import, which a model on our own decoder should not pay.
        from lorakit.models.foreign.loading import load_foreign

        decoder = foreign = load_foreign(repository, config, checkpoint, options, plan.lengths.context)
        has_own_cache = foreign.has_own_cache
        read_tensor = foreign.tensors.get  # transformers may have renamed or joined those of the files
        slower = f"{repository.name} runs on transformers' own layers, which is slower: {plan.obstacle}."
        warn(slower + foreign.describe_losses())
    elif towers.has_towers(config):
        decoder, vision = _load_with_towers(repository, config, checkpoint, vision_family, options)
    else:
        packer = _make_packer(checkpoint, options)
        decoder = Decoder(families.family_of(config).build(packer), packer)
    return Model(
        repository.name,
        config,
        read_tensor,
        decoder,
        chat_tokenizer,
        plan.lengths,
        capabilities,
        plan.quantization,
        vision,
        plan.obstacle_to_images,
        has_own_cache,
    )


def _open_checkpoint(
    repository: Repository, config: Any, rename: Callable[[str], str], weight_format: WeightFormat | None
) -> tuple[Checkpoint, Capabilities]:
    checkpoint = Checkpoint(repository, rename, weight_format)
    capabilities = read_model_capabilities(repository, config, checkpoint)
    if "generate" not in capabilities.tasks:
        # No row will reach the language model's head. The embedding stands in for it, at no cost.
        config.tie_word_embeddings = True
    return checkpoint, capabilities


def _make_packer(checkpoint: Checkpoint, options: EngineOptions) -> Packer:
    backend = choose_backend(options, checkpoint.main_dtype)
    int8 = options.quantize == "int8"
    if int8 and not isinstance(backend, Quantizing):
        raise OptionError(
            f"quantize='int8' needs the compiled CPU backend, and this is the {backend.name} one. Leave it out.",
            field="quantize",
        )
    return Packer(checkpoint, backend, int8=int8)


def _read_vision_family(
    repository: Repository, config: Any, chat_tokenizer: ChatTokenizer, options: EngineOptions
) -> "VisionFamily":
    # transformers' model code takes seconds to import, which a text model should not pay.
    from lorakit.models.vision.vision import read_family

    return read_family(repository, config, chat_tokenizer.tokenizer, options.max_image_tiles)


def _load_with_towers(
    repository: Repository,
    config: Any,
    checkpoint: Checkpoint,
    vision_family: "VisionFamily | None",
    options: EngineOptions,
) -> tuple[Decoder, "Vision | None"]:
    packer = _make_packer(checkpoint, options)
    parts = families.family_of(towers.language_config(config)).build(packer)
    decoder = Decoder(towers.with_own_head(parts, config), packer)
    if vision_family is None:
        unused = decoder.modules.unused | towers.tower_modules(repository, config)
        decoder.modules = replace(decoder.modules, unused=unused)
        return decoder, None

    from lorakit.models.vision.vision import Vision

    return decoder, Vision(vision_family, config, checkpoint, decoder)


@contextmanager
def without_load_report() -> Iterator[None]:
    """transformers warns of a classifier's head that is missing or left over, where we bring it ourselves."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
