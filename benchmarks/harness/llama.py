"""llama.cpp as install-llama built it, and its files. They are written once, which needs the gguf package."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path

from harness.files import CACHE, Files
from harness.servers import Server, serving
from harness.workloads import ADAPTER_NAMES
from lorakit.base.machine import usable_cores

PACKAGE = Path(os.environ.get("LLAMA_CPP", CACHE / "llama-cpp-python"))
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", CACHE / "llama-cpp-source/vendor/llama.cpp"))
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
    if not _is_smollm(files):
        return _converted(files, {"base": files.model})[0]
    return _written(files, "base", lambda path: _writer().write_base(files.model, path))


def adapters(files: Files) -> list[Path]:
    if not _is_smollm(files):
        return _converted(files, files.adapters)
    return [adapter(files, name) for name in ADAPTER_NAMES]


def adapter(files: Files, name: str) -> Path:
    return _written(files, name, lambda path: _writer().write_adapter(files.model, files.adapters[name], path))


def converted_base(files: Files, kind: str) -> Path:
    """`kind` is one of llama-quantize's, such as Q8_0."""

    def write(path: Path) -> None:
        command = [_program("llama-quantize"), base(files), path, kind]
        subprocess.run(command, env=os.environ | _VARIABLES, check=True, capture_output=True)

    return _written(files, f"base-{kind}", write)


def _is_smollm(files: Files) -> bool:
    return "SmolLM2" in files.work.name


def _converted(files: Files, folders: dict[str, Path]) -> list[Path]:
    """By llama.cpp's own scripts, which know every model that it runs."""
    paths = {folder: files.work / f"{name}.gguf" for name, folder in folders.items()}
    unfinished = {folder: path.with_suffix(".unfinished") for folder, path in paths.items() if not path.exists()}
    if unfinished:
        if not SOURCE.exists():
            raise SystemExit(f"There is no {SOURCE}. Run benchmarks/install-llama first.")
        script = Path(__file__).with_name("llama_converters.py")
        command = [sys.executable, "-P", script, SOURCE, files.model, *chain.from_iterable(unfinished.items())]
        log = files.work / "conversion.log"
        with log.open("w") as output:
            if subprocess.run(command, stdout=output, stderr=output, check=False).returncode:
                raise SystemExit(f"llama.cpp cannot convert this model or its adapters: see {log}")
    for folder, path in unfinished.items():
        path.rename(paths[folder])
    return list(paths.values())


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
