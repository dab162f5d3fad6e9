"""Picks the device, the number type and the backend. A slower path is never taken in silence."""

import importlib
import os

import torch

from lorakit.config import EngineOptions
from lorakit.errors import OptionError, first_line, warn
from lorakit.kernels import self_check
from lorakit.kernels.backend import Backend
from lorakit.kernels.reference import ReferenceBackend
from lorakit.machine import usable_cores

LEVEL_VARIABLE = "LORAKIT_CPU_LEVEL"


def choose_backend(options: EngineOptions, stored_dtype: torch.dtype) -> Backend:
    device = _choose_device(options)
    dtype = _choose_dtype(options.dtype, stored_dtype, device)
    if options.backend != "reference":
        obstacle = _obstacle_to_compiled(device)
        if obstacle is None:
            return _compiled_backend(dtype, options.threads or min(torch.get_num_threads(), usable_cores()))
        if options.backend == "cpu":
            raise OptionError(f"backend='cpu' cannot be used: {obstacle}.")
        warn(f"Running on the slow reference backend: {obstacle}.")
    return reference_backend(options, stored_dtype)


def reference_backend(options: EngineOptions, stored_dtype: torch.dtype) -> ReferenceBackend:
    device = _choose_device(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    return ReferenceBackend(device, _choose_dtype(options.dtype, stored_dtype, device))


def _choose_device(options: EngineOptions) -> torch.device:
    if options.device == "auto":
        return torch.device("cuda" if options.backend != "cpu" and torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=options.device).cpu().to(options.device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device
        raise OptionError(f"The device {options.device!r} cannot be used: {first_line(error)}.") from None


def _choose_dtype(wanted: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    usable = [torch.float32, torch.bfloat16, *([] if device.type == "cpu" else [torch.float16])]
    if wanted == "auto":
        return stored if stored in usable else torch.float32  # which holds every float16 exactly
    dtype: torch.dtype = getattr(torch, wanted)
    if dtype not in usable:
        raise OptionError("A CPU does not compute in float16. Use bfloat16 or float32: both load float16 files.")
    return dtype


def _obstacle_to_compiled(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"lorakit has compiled kernels for the CPU only, and the device is {device}"
    try:
        importlib.import_module("lorakit.kernels._core")
    except ModuleNotFoundError:
        return (
            "lorakit was installed without its compiled core. "
            "Install a C++20 compiler and the Python headers, then install lorakit again"
        )
    except ImportError as error:
        return f"the compiled core does not load ({first_line(error)}). Install lorakit again"
    return None


def _compiled_backend(dtype: torch.dtype, threads: int) -> Backend:
    from lorakit.kernels import _core
    from lorakit.kernels.cpu import CpuBackend

    levels, forced = _core.available_levels(), os.environ.get(LEVEL_VARIABLE)
    if forced and forced not in levels:
        raise OptionError(f"{LEVEL_VARIABLE} is {forced!r}, but this processor runs only {', '.join(levels)}.")
    for level in levels[levels.index(forced) if forced else 0 : -1]:
        if self_check.agrees(CpuBackend(dtype, level, threads), CpuBackend(dtype, "portable", 1)):
            return CpuBackend(dtype, level, threads)
        warn(f"The {level} kernels gave wrong results on this processor, so a slower level is used.")
    return CpuBackend(dtype, "portable", threads)
