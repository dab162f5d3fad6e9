"""Imports FlashInfer so that it finds the tools that it builds its kernels with."""

import importlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

# The line of `nvcc --dryrun` that gives the folder of the real program.
_OWN_FOLDER = re.compile(r"^#\$ _HERE_=(.+)$", re.MULTILINE)
_NVCC_SECONDS = 30


def import_flashinfer() -> Any:
    # It then builds its kernels with nvcc, and never fetches one.
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    point_at_toolkit()
    flashinfer = importlib.import_module("flashinfer")
    # It starts ninja by name, which fails where the environment is not activated, as in notebooks.
    if not shutil.which("ninja"):
        folder = importlib.import_module("ninja").BIN_DIR
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    return flashinfer


def point_at_toolkit() -> None:
    """Sets CUDA_HOME where FlashInfer would look for headers and libraries in the wrong place.

    Unless it is told, FlashInfer takes the folder above nvcc's for the CUDA toolkit. That is wrong
    if the nvcc on PATH is a link, or a script that starts the real one.
    """
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = shutil.which("nvcc", path=Path(named, "bin") if named else None)
    if found is None:
        return  # FlashInfer tries /usr/local/cuda, or says what is missing
    nvcc = Path(found)
    # nvcc looks for its own parts beside the path that started it, so a link has to be followed.
    # A link to another program stays: ccache goes by the name that started it.
    program = nvcc.resolve() if nvcc.resolve().name == "nvcc" else nvcc
    if program != nvcc:
        os.environ.setdefault("FLASHINFER_NVCC", str(program))
    if (nvcc.parent.parent / "include" / "cuda_runtime.h").exists():
        return
    toolkit = _toolkit_of(program)
    if toolkit:
        os.environ["CUDA_HOME"] = str(toolkit)
        # A wrapper may add flags that it needs.
        os.environ.setdefault("FLASHINFER_NVCC", str(program))


def _toolkit_of(nvcc: Path) -> Path | None:
    command = [str(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]
    report = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_NVCC_SECONDS,
    )
    match = _OWN_FOLDER.search(report.stderr)
    return Path(match[1].strip()).resolve().parent if match else None
