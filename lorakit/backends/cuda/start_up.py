"""Says why the CUDA backend cannot start. Imports neither Triton nor FlashInfer."""

import importlib.util
import re
import subprocess

import torch

from lorakit.backends.protocol import BackendUnavailableError
from lorakit.base.errors import Detail, LorakitError, first_line, install_command, log

_LEAST_CAPABILITY = (8, 0)  # Ampere
_MOST_QUOTED_LINES = 4
_LONGEST_QUOTED_LINE = 400
# What ninja itself prints around the compilers' output.
_NINJA_LINE = re.compile(r"ninja: (Entering|build stopped)|\[\d+/\d+\] |FAILED: ")
_ERROR_LINE = re.compile(r"\b(error|fatal|killed|cannot find|not found|no such file)\b", re.IGNORECASE)


def require_supported(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or torch.version.hip:
        obstacle = "the CUDA kernels need an NVIDIA GPU as the device"
        if not torch.cuda.is_available():
            obstacle += f", and torch {torch.__version__} finds none"
        raise BackendUnavailableError(obstacle)
    if dtype == torch.float32:
        raise BackendUnavailableError(
            "the CUDA kernels do not compute in float32. Use dtype='bfloat16' or 'float16'",
        )
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise BackendUnavailableError(
            f"the CUDA kernels need an Ampere GPU or a later one, and this is a {name}",
        )
    for package in ("flashinfer", "triton"):
        if importlib.util.find_spec(package) is None:
            raise BackendUnavailableError(
                f"{package} is not installed. Run `",
                Detail(install_command("cuda")),
                "`",
            )


def failure_of(error: Exception) -> BackendUnavailableError:
    """Whatever FlashInfer, nvcc, Triton or the self-check raised, with its cause in a few lines."""
    log.debug("The CUDA backend failed to start", exc_info=error)
    cause = error.args if isinstance(error, LorakitError) else (Detail(_describe(error)),)
    return BackendUnavailableError("the CUDA kernels failed at start (", *cause, ")")


def _describe(error: BaseException) -> str:
    """A failed build's first line says only that it failed.

    The reason is in the compiler's output.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, subprocess.CalledProcessError) and (cause.stderr or cause.output):
            return f"a build failed: {_compiler_errors(cause.stderr or cause.output)}"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {first_line(error)}"
    return first_line(error)


def _compiler_errors(output: str | bytes) -> str:
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    messages = []
    follows_failure = False  # ninja repeats the failed command there
    for line in text.splitlines():
        if line.strip() and not follows_failure and not _NINJA_LINE.match(line):
            messages.append(line.strip())
        follows_failure = line.startswith("FAILED: ")
    messages = list(dict.fromkeys(messages))  # parallel jobs fail in the same words
    errors = [line for line in messages if _ERROR_LINE.search(line)]
    quoted = errors[:_MOST_QUOTED_LINES] or messages[-_MOST_QUOTED_LINES:]
    return "; ".join(line[-_LONGEST_QUOTED_LINE:] for line in quoted)
