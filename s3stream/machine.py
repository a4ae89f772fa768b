"""The cores, memory and open files that this process may use, within a container's limits."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY_V2 = ("memory.max", "memory.current", "inactive_file")
_MEMORY_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *core_quotas(_read_membership(), _CGROUPS)])


def max_connections() -> float:
    """Return how many connections this process may open: half of its limit on open files, or inf if none."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit / 2 if limit > 0 else math.inf


def free_memory() -> int:
    return min([int(psutil.virtual_memory().available), *memory_left(_read_membership(), _CGROUPS)])


def core_quotas(membership: str, root: Path) -> Iterator[int]:
    """Yield the CPU quota, in cores, of each cgroup. `membership` is the text of /proc/self/cgroup."""
    for group, is_v1 in _cgroups("cpu", membership, root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # The group is hidden, or its quota is "max".
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            if quota > 0:
                yield math.ceil(quota / period)


def memory_left(membership: str, root: Path) -> Iterator[int]:
    """Yield the bytes that each cgroup can still use, counting reclaimable page cache as free."""
    for group, is_v1 in _cgroups("memory", membership, root):
        limit, usage, reclaimable = _MEMORY_V1 if is_v1 else _MEMORY_V2
        with contextlib.suppress(OSError, ValueError):
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            used = int((group / usage).read_text()) - int(stats.get(reclaimable, 0))
            yield max(int((group / limit).read_text()) - used, 0)


def _read_membership() -> str:
    try:
        return Path("/proc/self/cgroup").read_text()
    except OSError:
        return ""


def _cgroups(controller: str, membership: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield (folder, is_v1) for this process's cgroup and its parents. A container may see only the root."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from ((root / controllers / level, bool(controllers)) for level in (own, *own.parents))
