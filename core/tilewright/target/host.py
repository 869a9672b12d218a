"""What the operating system knows of this machine: its name, its caches, and the cores and memory that we may use."""

import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@functools.cache
def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cache_bytes() -> tuple[int, int] | None:
    """The sizes of the L1 and L2 data caches, or None if the system does not report them."""
    sizes = {}
    for cache in _CPUS.glob("cpu0/cache/index*"):
        size = _read(cache / "size")
        if _read(cache / "type") != "Instruction" and size.endswith("K") and size[:-1].isdigit():
            sizes[_read(cache / "level")] = int(size[:-1]) << 10
    return (sizes["1"], sizes["2"]) if sizes.get("1") and sizes.get("2") else None


def default_threads() -> int:
    """The number of physical cores that the process may run on, within its cgroup's CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(math.floor(min(len(cores), _cpu_quota())), 1)


def _cpu_quota() -> float:
    limits = [math.inf]
    for folder in _cgroups("cpu"):
        numbers = _read(folder / "cpu.max").split()
        numbers = numbers or [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        if len(numbers) == 2 and all(number.isdigit() and int(number) for number in numbers):
            limits.append(int(numbers[0]) / int(numbers[1]))
    return min(limits)


@functools.cache
def memory_bytes() -> int:
    """The machine's memory, within the limit of the process's cgroup."""
    limits = [_read(folder / name) for folder in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def too_large(size: int, purpose: str) -> str:
    """The message for an allocation that this machine cannot make."""
    machine = f"a machine with {memory_bytes() >> 20:,} MB"
    return f"cannot allocate {size >> 20:,} MB for {purpose}, on {machine}; use smaller inputs"


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of our cgroup and its ancestors, under either version of cgroups."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (_CGROUP / controllers / part for part in (own, *own.parents))
