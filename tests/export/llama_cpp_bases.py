"""Converts models with llama.cpp's own converter. Arguments: its source folder, then the models' folders.

A process of its own, since that converter needs its own version of the gguf package.
"""

import sys
import traceback
from pathlib import Path

source, *models = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402
from conversion.base import ModelBase, ModelType, get_model_architecture  # noqa: E402

for folder in models:
    architecture = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    # By a name such as "phi3", llama.cpp would expect that model's special tokens.
    converter = get_model_class(architecture)(
        folder, gguf.LlamaFileType.ALL_F32, folder / "base.gguf", model_name="tiny"
    )
    # It knows only the tokenizers of real models. The checks send token ids.
    converter.get_vocab_base_pre = lambda tokenizer: "default"
    converter.set_vocab = converter._set_vocab_gpt2
    try:
        converter.write()
    except Exception:  # only that family's test should fail
        traceback.print_exc()
