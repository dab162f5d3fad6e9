"""Follows the README's Python and the tutorial in an empty folder, with the lorakit that this Python has installed."""

import sys
from pathlib import Path

from docs.pages import ROOT, blocks_of
from docs.running import follow

import lorakit

if __name__ == "__main__":
    assert not Path(lorakit.__file__).is_relative_to(ROOT)
    example = [block for block in blocks_of("README.md") if block.language == "python"]
    tutorial = [block for block in blocks_of("docs/tutorial.md") if block.runs() and "pip install" not in block.code]
    for blocks in (example, tutorial):
        follow(blocks, Path.cwd(), programs=Path(sys.executable).parent)
