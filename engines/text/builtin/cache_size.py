"""How large the built-in engine's cache is, where the configuration does not say."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from parley.engines.runtime import devices

CPU_CACHE_BYTES = 1024 << 20
CPU_MEMORY_SHARE = 0.5  # of what is available, at most, to hold one whole context
GPU_CACHE_SHARE = 0.6  # of what is free once the weights are in; the rest is for a step's activations
GPU_ACTIVATION_BYTES = 1 << 30  # what is left for them at least, to hold one whole context

MEMINFO = Path("/proc/meminfo")
CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: its limit, its statistics, and the name there of the memory that cannot be reclaimed.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def default_bytes(device: torch.device, context_bytes: int, mapped_bytes: int = 0) -> int:
    """The usual size, or what one whole context takes if that is more, as far as memory allows."""
    if device.type == "cpu":
        available = available_memory() - mapped_bytes  # the system counts mapped weights as free
        return max(CPU_CACHE_BYTES, min(context_bytes, int(available * CPU_MEMORY_SHARE)))
    free, total = torch.cuda.mem_get_info(device)
    spare = free - devices.headroom(total)
    usual = min(free * GPU_CACHE_SHARE, spare)
    return max(0, int(usual), int(min(context_bytes, spare - GPU_ACTIVATION_BYTES)))


def available_memory() -> int:
    """In bytes, within a container's limit too."""
    try:
        available = _figure(MEMINFO, "MemAvailable:") << 10
    except (OSError, ValueError):  # not Linux: suppose that half is in use
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for limit, statistics, used in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such files, or the limit is "max"
            limit_bytes = int((CGROUP / limit).read_text())
            used_bytes = _figure(CGROUP / statistics, used)
            available = min(available, limit_bytes - used_bytes)
    return available


def _figure(path: Path, name: str) -> int:
    """The number that follows `name` in a file of the kernel's."""
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
