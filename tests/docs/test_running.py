"""The README's Python runs, and a page that is wrong would not pass."""

import pytest
from docs.pages import Block, blocks_of
from docs.running import run_blocks


def block(language, code, *prints):
    return Block("page.md:1", language, code, None, list(prints))


@pytest.mark.real_model
def test_the_python_of_the_readme(tmp_path):
    (snippet,) = (each for each in blocks_of("README.md") if each.language == "python")
    run_blocks([snippet], tmp_path)


def test_blocks_share_a_folder_variables_and_names(tmp_path):
    shell = block("sh", "export ONE=1  # a comment\necho 2 \\\n > two")
    python = block("python", "import asyncio, os\nboth = os.environ['ONE'] + open('two').read()")
    run_blocks([shell, python, block("python", "print(await asyncio.sleep(0, both))", "12")], tmp_path)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (block("sh", "false | cat\ntrue"), "This failed: false"),
        (block("sh", "echo Bergen", "Oslo"), "did not print 'Oslo'"),
        (block("sh", "false lorakit serve"), "This failed"),
        (block("sh", "echo localhost:8000"), "has started no server"),
        (block("sh", "echo lorakit adapters unload sql"), "has started no server"),
        (block("sh", "echo http://127.0.0.1:9000"), "Only the default address"),
        (block("sh", "echo lorakit serve --host 0.0.0.0"), "Only the default address"),
        (block("python", "engine.serve()"), "Only the default address"),
    ],
)
def test_a_wrong_block_fails(wrong, cause, tmp_path):
    with pytest.raises(AssertionError, match=cause):
        run_blocks([wrong], tmp_path)
