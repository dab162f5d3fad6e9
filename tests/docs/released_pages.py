"""The manual of the last release, run on today's code. `make test-released-docs` runs this."""

import subprocess

import pytest
from docs.pages import ROOT, blocks_of
from docs.running import run_blocks

RELEASE = "15d0598"  # 0.1.0


def released_pages():
    files = subprocess.check_output(["git", "ls-tree", "--name-only", RELEASE, "docs/"], cwd=ROOT, text=True).split()
    return ["README.md", "adapters/README.md", *(file for file in files if file.endswith(".md"))]


def blocks_to_run(page):
    """An install tells of the registry, not of this code."""
    return [block for block in blocks_of(page, RELEASE) if block.runs() and "pip install" not in block.code]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [page for page in released_pages() if blocks_to_run(page)])
def test_a_released_page_runs(page, tmp_path):
    run_blocks(blocks_to_run(page), tmp_path)
