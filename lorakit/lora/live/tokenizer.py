"""A tokenizer that is still in memory, as files."""

import os
import shutil
import tempfile
import weakref
from typing import Any

from lorakit.base.errors import AdapterError, first_line

_SETTINGS = (
    "added_tokens_decoder",
    "special_tokens_map",
    "all_special_tokens",
    "vocab_size",
    "chat_template",
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
    "model_max_length",
)
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class SavedTokenizer:
    """Its folder lasts as long as it does."""

    def __init__(self, tokenizer: Any, state: str) -> None:
        self.state = state
        try:
            self.folder = tempfile.mkdtemp(prefix="lorakit-tokenizer-")
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
            tokenizer.save_pretrained(self.folder)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise AdapterError(f"The live tokenizer cannot be copied: {first_line(error)}.") from error

    def is_current(self, state: str) -> bool:
        # A cleaner of the temporary folder may have come by during a long run.
        return state == self.state and os.path.isfile(f"{self.folder}/tokenizer_config.json")  # noqa: PTH113


_saved: weakref.WeakKeyDictionary[Any, SavedTokenizer] = weakref.WeakKeyDictionary()


def save_tokenizer(tokenizer: Any) -> SavedTokenizer:
    """Saving takes longer than loading an adapter, so it is done again only when the tokenizer has been changed."""
    state = _state_of(tokenizer)
    saved = _saved.get(tokenizer)
    if saved is None or not saved.is_current(state):
        saved = _saved[tokenizer] = SavedTokenizer(tokenizer, state)
    return saved


def _state_of(processor: Any) -> str:
    tokenizer = getattr(processor, "tokenizer", processor)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    settings = [getattr(tokenizer, name, None) for name in _SETTINGS]
    stages = [getattr(backend, name, None) for name in _STAGES]
    return repr((id(backend), processor.chat_template, settings, stages))
