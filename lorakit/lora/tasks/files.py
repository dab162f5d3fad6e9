"""The files that give a classifier its labels, and an embedding model its pooling."""

import os
from pathlib import Path

MODEL_CONFIG = "config.json"
# Those of sentence-transformers.
MODULES = "modules.json"
POOLING_FOLDER = "1_Pooling"
POOLING = f"{POOLING_FOLDER}/config.json"
PROMPTS = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"

TASK_FILES = (MODEL_CONFIG, MODULES, POOLING, PROMPTS, TRANSFORMER)


def task_files_in(folder: Path) -> list[str]:
    """As paths from the folder."""
    # Path is several times as slow, and a request may be waiting.
    return [name for name in TASK_FILES if os.path.lexists(f"{folder}/{name}")]
