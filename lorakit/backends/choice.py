"""Picks the device, the number type and the backend.

There is one fallback, at start: with backend="auto", the reference backend takes the place of one
that cannot run, and a warning names the cause. A backend that was asked for by name is an error instead.
"""

import gc
import importlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from lorakit.backends.cpu import self_check
from lorakit.backends.cuda.start_up import failure_of, require_supported
from lorakit.backends.protocol import Backend, BackendUnavailableError
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.errors import Detail, OptionError, first_line, warn
from lorakit.base.machine import usable_cores
from lorakit.base.options import EngineOptions

LEVEL_VARIABLE = "LORAKIT_CPU_LEVEL"

_T = TypeVar("_T")


def choose_backend(options: EngineOptions, stored_dtype: torch.dtype) -> Backend:
    """Finds what stands in a backend's way before any weight is loaded, as far as that can be known."""
    device = _choose_device(options)
    dtype = _choose_dtype(options.dtype, stored_dtype, device)
    try:
        if options.backend == "cuda" or (options.backend == "auto" and device.type == "cuda"):
            return _cuda_backend(device, dtype)
        if options.backend != "reference":
            return _cpu_backend(device, dtype, options.threads)
    except BackendUnavailableError as obstacle:
        _warn_or_refuse(options, obstacle)
    return reference_backend(options, stored_dtype)


def with_fallback(build: Callable[[EngineOptions], _T], options: EngineOptions) -> _T:
    """Builds again, on the reference backend, if `Backend.start` fails.

    Nothing of the first try is kept.
    """
    try:
        return build(options)
    except BackendUnavailableError as obstacle:
        _warn_or_refuse(options, obstacle)
    gc.collect()  # the first weights and cache have to go before a second set fits
    return build(replace(options, backend="reference"))


def reference_backend(options: EngineOptions, stored_dtype: torch.dtype) -> ReferenceBackend:
    device = _choose_device(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    return ReferenceBackend(device, _choose_dtype(options.dtype, stored_dtype, device))


def _warn_or_refuse(options: EngineOptions, obstacle: BackendUnavailableError) -> None:
    if options.backend != "auto":
        refusal = OptionError(f"backend={options.backend!r} cannot be used: ", *obstacle.args, ".")
        raise refusal from obstacle.__cause__
    warn(f"Running on the slow reference backend: {obstacle}.")


def _choose_device(options: EngineOptions) -> torch.device:
    name = options.device
    if name == "auto":
        has_gpu = options.backend != "cpu" and torch.cuda.is_available()
        name = "cuda" if has_gpu else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # some devices, such as "meta", hold no data
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device
        raise OptionError(
            f"The device {name!r} cannot be used: ",
            Detail(first_line(error)),
            ".",
        ) from None
    # A tensor's device has its index, so other threads use the same GPU whichever is their own.
    return probe.device


def _choose_dtype(wanted: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    usable = [torch.float32, torch.bfloat16]
    if device.type != "cpu":
        usable.append(torch.float16)
    if wanted == "auto":
        return stored if stored in usable else torch.float32  # which holds every float16 exactly
    dtype: torch.dtype = getattr(torch, wanted)
    if dtype not in usable:
        raise OptionError(
            "A CPU does not compute in float16. Use bfloat16 or float32: both load float16 files.",
        )
    return dtype


def _cuda_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    require_supported(device, dtype)
    try:
        from lorakit.backends.cuda.backend import CudaBackend
        from lorakit.backends.cuda.gpu import Gpu

        return CudaBackend(Gpu(device), dtype)
    except Exception as error:  # importing FlashInfer and Triton can fail in any way
        raise failure_of(error) from error


def _cpu_backend(device: torch.device, dtype: torch.dtype, threads: int | None) -> Backend:
    """On the best level of instructions that passes its self-check."""
    _require_compiled_core(device)
    from lorakit.backends.cpu import _core
    from lorakit.backends.cpu.backend import CpuBackend

    threads = threads or min(torch.get_num_threads(), usable_cores())
    levels = _core.available_levels()  # from the best to "portable"
    forced = os.environ.get(LEVEL_VARIABLE)
    if forced:
        if forced not in levels:
            raise OptionError(
                f"{LEVEL_VARIABLE} is {forced!r}, but this processor runs only {', '.join(levels)}.",
            )
        levels = levels[levels.index(forced) :]
    for level in levels[:-1]:
        if self_check.agrees(CpuBackend(dtype, level, threads), CpuBackend(dtype, "portable", 1)):
            return CpuBackend(dtype, level, threads)
        warn(f"The {level} kernels gave wrong results on this processor, so a slower level is used.")
    return CpuBackend(dtype, "portable", threads)


def _require_compiled_core(device: torch.device) -> None:
    if device.type != "cpu":
        raise BackendUnavailableError(f"the compiled core is for CPUs, and the device is {device}")
    try:
        importlib.import_module("lorakit.backends.cpu._core")
    except ModuleNotFoundError as error:
        raise BackendUnavailableError(
            "lorakit was installed without its compiled core. "
            "Install a C++20 compiler and the Python headers, then install lorakit again",
        ) from error
    except ImportError as error:
        raise BackendUnavailableError(
            "the compiled core does not load (",
            Detail(first_line(error)),
            "). Install lorakit again",
        ) from error
