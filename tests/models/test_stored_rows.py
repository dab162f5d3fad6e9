"""Reading a part of a tensor."""

import json

import pytest
import torch
from safetensors.torch import save_file

from lorakit.base.errors import ModelError
from lorakit.models.stored_rows import DTYPES, read_rows


@pytest.mark.parametrize("name", DTYPES)
def test_rows_have_the_bits_that_were_saved(tmp_path, name):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2 if name == "BOOL" else 256, (5, 3, 8), dtype=torch.uint8, generator=generator)
    save_file({"a": torch.ones(3), "b": bits.view(DTYPES[name])}, tmp_path / "file")
    for rows in (slice(1, 3), slice(4, 9), slice(2, 2)):
        got = read_rows(tmp_path / "file", "b", rows)
        assert got.dtype == DTYPES[name]
        assert torch.equal(got.view(torch.uint8), bits[rows])


def test_a_file_may_be_larger_than_memory(tmp_path):
    """It has a hole in the place of nearly all of its data."""
    path, rows, width = tmp_path / "file", 2**30, 2**10
    header = json.dumps({"a": {"dtype": "U8", "shape": [rows, width], "data_offsets": [0, rows * width]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows - 1) * width, 1)
        file.write(b"\7" * width)
    assert read_rows(path, "a", slice(rows - 2, rows)).tolist() == [[0] * width, [7] * width]

    with path.open("r+b") as file:
        file.truncate(2**12)
    with pytest.raises(ModelError, match="half-written or damaged"):
        read_rows(path, "a", slice(rows - 2, rows))
