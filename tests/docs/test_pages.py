"""What can be known of the manual without running it."""

import json
import re
import tomllib

import pytest
import typer
import yaml
from docs.pages import PAGES, ROOT, blocks_of, commands_of, tokens_of
from docs.reductions import REDUCTIONS

from lorakit.cli.main import app

every_page = pytest.mark.parametrize("page", PAGES)


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def mentions(page):
    """The code in its sentences and tables, and its commands, even those that cannot run here."""
    spans = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    return spans + [command for block in blocks_of(page) if block.language == "sh" for command in commands_of(block)]


def anchors(page):
    tokens = tokens_of(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@every_page
def test_every_block_is_run_or_marked_or_a_sample_that_parses(page):
    for block in blocks_of(page):
        {"json": json.loads, "yaml": yaml.safe_load}.get(block.language, str)(block.code)
        if block.language == "text" and page != "docs/cli.md":  # which shows each command's usage
            assert not re.search(r"^(\$|>>>|lorakit|make|pip|python|curl) ", block.code, re.M), block.place
        assert block.needs != "ray" or page == "docs/scaling.md", "`make test-ray` runs no other page"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```\nls\n```", "language"),
        ("```bash\nls\n```", "language"),
        ("    ls", "language"),
        ("<!-- needs: time -->\n```sh\nls\n```", "not a mark"),
        ("<!-- needs: gpu -->\n\nText.\n\n```sh\nls\n```", "belongs to no block"),
        ("```sh\nlorakit serve --replicas 2\n```", "starts Ray"),
    ],
)
def test_a_block_that_would_escape_or_start_ray_is_refused(text, cause, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=cause):
        blocks_of(tmp_path / "page.md")


@every_page
def test_links_and_paths_lead_somewhere(page):
    for token in inline_tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and not target.startswith("https://"):
            file, _, anchor = target.partition("#")
            path = (ROOT / page).parent / file if file else ROOT / page
            assert path.exists(), target
            assert not anchor or anchor in anchors(path), target
    for path in re.findall(r"(?<![\w/])(?:benchmarks|docs|examples|tests)/[\w./-]+", " ".join(mentions(page))):
        assert (ROOT / path).exists(), path


@every_page
def test_the_targets_commands_and_flags_that_it_mentions_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    lorakit = typer.main.get_command(app)
    for program, *words in map(str.split, mentions(page)):
        if program == "make" and words:
            assert words[0] in targets
        elif program == "lorakit":
            command = lorakit
            while hasattr(command, "commands") and words and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            flags = {flag for each in command.params for flag in each.opts + each.secondary_opts}
            assert {word for word in words if word.startswith("--")} <= flags | {"--help"}


@every_page
def test_lorakit_is_installed_from_a_checkout_with_extras_that_it_has(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for command in filter(re.compile("pip install").search, mentions(page)):
        assert not re.search(r"""\s["']?lorakit""", command), "the project is on no index"
        assert all(name in extras for names in re.findall(r"\[(.+)\]", command) for name in names.split(","))


def test_every_reduction_is_of_a_command_that_the_manual_has():
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "sh" and block.runs()]
    commands = [command for block in blocks for command in commands_of(block)]
    assert [pattern for pattern in REDUCTIONS if not any(map(re.compile(pattern).search, commands))] == []


def test_the_readme_links_to_every_page():
    assert {token.attrs.get("href") for token in inline_tokens("README.md")} >= set(PAGES[1:])


def test_every_public_python_name_is_in_the_manual():
    documented = set(re.findall(r"\w+", " ".join(mention for page in PAGES for mention in mentions(page))))
    kinds = r"^(?:event|python|option|sampling|setting|stats)\b[^:.\n]*[:.](.*)"
    listed = " ".join(re.findall(kinds, (ROOT / "tests/public_names.txt").read_text(), re.M))
    names = set(re.findall(r"(?<![=\w'.])[A-Za-z]\w+", listed))
    assert {"load_adapter", "max_tokens", "kv_bytes", "missed_key"} <= names
    assert names - documented == set()
