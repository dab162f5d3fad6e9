"""How much of this machine the process may use, a container's limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for group in _control_groups("cpu"):
        version_2 = _numbers(group / "cpu.max")
        version_1 = _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period]:
                cores = min(cores, max(1, quota // period))
    return cores


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            # The group's own usage counts the page cache, which would give way to us.
            available = min(available, max(0, limit - psutil.Process().memory_info().rss))
    return available


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, since a limit may be set on any of them."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_GROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Leaves out "max" and -1, which both mean no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
