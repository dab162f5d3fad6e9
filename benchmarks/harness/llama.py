"""llama.cpp as install-llama built it, and its files. They are written once, which needs the gguf package."""

import os
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from harness.files import CACHE, Files
from harness.servers import Server, serving
from lorakit.base.machine import usable_cores

PACKAGE = Path(os.environ.get("LLAMA_CPP", CACHE / "llama-cpp-python"))
_VARIABLES = {"LD_LIBRARY_PATH": str(PACKAGE / "lib")}


def server(
    files: Files,
    flags: list[str],
    *selector: Callable[[str], dict],
    kind: str | None = None,
) -> AbstractContextManager[Server]:
    """With bfloat16 weights, unless they are converted to `kind`."""
    model = converted_base(files, kind) if kind else base(files)
    command = [_program("llama-server"), "--model", str(model), "--threads", str(usable_cores()), *flags]
    return serving(command, files.work, _VARIABLES, *selector)


def base(files: Files) -> Path:
    return _written(files, "base", lambda path: _writer().write_base(files.model, path))


def adapter(files: Files, name: str) -> Path:
    return _written(files, name, lambda path: _writer().write_adapter(files.model, files.adapters[name], path))


def converted_base(files: Files, kind: str) -> Path:
    """`kind` is one of llama-quantize's, such as Q8_0."""

    def write(path: Path) -> None:
        command = [_program("llama-quantize"), base(files), path, kind]
        subprocess.run(command, env=os.environ | _VARIABLES, check=True, capture_output=True)

    return _written(files, f"base-{kind}", write)


def _written(files: Files, name: str, write: Callable[[Path], None]) -> Path:
    if not (path := files.work / f"{name}.gguf").exists():
        write(unfinished := path.with_suffix(".unfinished"))
        unfinished.rename(path)
    return path


def _writer():
    from harness import to_gguf  # which the other contenders can do without

    return to_gguf


def _program(name: str) -> str:
    if not (path := PACKAGE / "bin" / name).exists():
        raise SystemExit(f"There is no {name} in {PACKAGE}. Run benchmarks/install-llama first.")
    return str(path)
