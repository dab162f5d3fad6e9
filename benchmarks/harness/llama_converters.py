"""Writes a model or its adapters as bfloat16 GGUF files, with llama.cpp's own scripts.

Arguments: llama.cpp's source, the model, and then pairs of a folder to convert and the file to write.
It is a process of its own, since those scripts need their own version of the gguf package.
"""

import importlib
import runpy
import sys
from pathlib import Path

source, model, *jobs = sys.argv[1:]
sys.path[:0] = [source, str(Path(source, "gguf-py"))]
# As --no-mtp, which the script for adapters lacks. The races draft nothing, and a random model has no head for that.
importlib.import_module("conversion.base").ModelBase.no_mtp = True
# It would join Qwen3.5's input projections in the model and not in the adapters, which then do not load.
importlib.import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()

for folder, out in zip(jobs[::2], jobs[1::2], strict=True):
    script = ["convert_hf_to_gguf.py"] if folder == model else ["convert_lora_to_gguf.py", "--base", model]
    sys.argv = [*script, folder, "--outtype", "bf16", "--outfile", out]
    runpy.run_path(str(Path(source, script[0])), run_name="__main__")
