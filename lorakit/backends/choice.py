"""Picks the device, the number type and the backend. A slower path is never taken in silence."""

import importlib.util
import os

import torch

from lorakit.backends.cpu import self_check
from lorakit.backends.protocol import Backend
from lorakit.backends.torch.batched import BatchedBackend
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.errors import OptionError, first_line, install_command, warn
from lorakit.base.machine import usable_cores
from lorakit.base.options import EngineOptions

LEVEL_VARIABLE = "LORAKIT_CPU_LEVEL"


def choose_backend(options: EngineOptions, stored_dtype: torch.dtype) -> Backend:
    device = _choose_device(options)
    dtype = _choose_dtype(options.dtype, stored_dtype, device)
    if options.backend == "cuda" or (options.backend == "auto" and device.type == "cuda"):
        try:
            return _cuda_backend(device, dtype)
        except Exception as error:  # importing FlashInfer and Triton can fail in any way
            give_way(options, first_line(error))
    elif options.backend != "reference":
        obstacle = _obstacle_to_compiled(device)
        if obstacle is None:
            return _compiled_backend(dtype, options.threads or min(torch.get_num_threads(), usable_cores()))
        give_way(options, obstacle)
    return reference_backend(options, stored_dtype)


def give_way(options: EngineOptions, obstacle: str) -> None:
    """Says why the reference backend takes over, unless another was asked for by name."""
    if options.backend != "auto":
        raise OptionError(f"backend={options.backend!r} cannot be used: {obstacle}.")
    warn(f"Running on the slow reference backend: {obstacle}.")


def reference_backend(options: EngineOptions, stored_dtype: torch.dtype) -> ReferenceBackend:
    device = _choose_device(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    kind = ReferenceBackend if device.type == "cpu" else BatchedBackend
    return kind(device, _choose_dtype(options.dtype, stored_dtype, device))


def _choose_device(options: EngineOptions) -> torch.device:
    has_card = options.device == "auto" and options.backend != "cpu" and torch.cuda.is_available()
    name = "cuda" if has_card else "cpu" if options.device == "auto" else options.device
    try:
        # A tensor's device has its index, so later threads use the same card whichever is current for them.
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device
        raise OptionError(f"The device {name!r} cannot be used: {first_line(error)}.") from None


def _choose_dtype(wanted: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    usable = [torch.float32, torch.bfloat16, *([] if device.type == "cpu" else [torch.float16])]
    if wanted == "auto":
        return stored if stored in usable else torch.float32  # which holds every float16 exactly
    dtype: torch.dtype = getattr(torch, wanted)
    if dtype not in usable:
        raise OptionError("A CPU does not compute in float16. Use bfloat16 or float32: both load float16 files.")
    return dtype


def _cuda_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if obstacle := _obstacle_to_cuda(device, dtype):
        raise OptionError(obstacle)
    from lorakit.backends.cuda.backend import CudaBackend
    from lorakit.backends.cuda.gpu import Gpu

    return CudaBackend(Gpu(device), dtype)


def _obstacle_to_cuda(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        found = "" if torch.cuda.is_available() else f", and torch {torch.__version__} finds none"
        return f"the CUDA kernels need an NVIDIA card as the device{found}"
    if dtype == torch.float32:
        return "the CUDA kernels do not compute in float32. Use dtype='bfloat16' or 'float16'"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return (
            f"the CUDA kernels need an Ampere card or a later one, and this is a {torch.cuda.get_device_name(device)}"
        )
    if missing := [name for name in ("flashinfer", "triton") if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed. Run `{install_command('cuda')}`"
    return None


def _obstacle_to_compiled(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the compiled core is for CPUs, and the device is {device}"
    try:
        importlib.import_module("lorakit.backends.cpu._core")
    except ModuleNotFoundError:
        return (
            "lorakit was installed without its compiled core. "
            "Install a C++20 compiler and the Python headers, then install lorakit again"
        )
    except ImportError as error:
        return f"the compiled core does not load ({first_line(error)}). Install lorakit again"
    return None


def _compiled_backend(dtype: torch.dtype, threads: int) -> Backend:
    from lorakit.backends.cpu import _core
    from lorakit.backends.cpu.backend import CpuBackend

    levels, forced = _core.available_levels(), os.environ.get(LEVEL_VARIABLE)
    if forced and forced not in levels:
        raise OptionError(f"{LEVEL_VARIABLE} is {forced!r}, but this processor runs only {', '.join(levels)}.")
    for level in levels[levels.index(forced) if forced else 0 : -1]:
        if self_check.agrees(CpuBackend(dtype, level, threads), CpuBackend(dtype, "portable", 1)):
            return CpuBackend(dtype, level, threads)
        warn(f"The {level} kernels gave wrong results on this processor, so a slower level is used.")
    return CpuBackend(dtype, "portable", threads)
