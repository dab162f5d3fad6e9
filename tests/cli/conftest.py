import io
import sys
import warnings
from dataclasses import dataclass

import pytest

from lorakit.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The real entry point, in this process and in an empty folder. Any traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LORAKIT_DEVICE", "cpu")
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["lorakit", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit_status:
            main()
        return Result(exit_status.value.code or 0, *capsys.readouterr())

    return run
