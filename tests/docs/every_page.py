"""Every command and snippet of the manual, on real models. `make test-docs` runs this."""

import pytest
from docs.pages import PAGES, blocks_of
from docs.running import run_page


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [page for page in PAGES if any(block.runs() for block in blocks_of(page))])
def test_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)
