"""How much memory this host or container has, and how much a process uses. Most of it needs Linux's /proc."""

import contextlib
import ctypes
import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# For each cgroup controller ("" in cgroup v2): the mount, the limit file, the usage file, and the prefix of
# the counters that include child groups.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class OomKillError(MemoryError):
    """Linux killed a process that this one had started."""


def total_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the smallest cgroup limit if that is lower."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _cgroups(root))])


def available_bytes(root: Path = Path("/")) -> int:
    """How much more can be allocated before Linux kills a process. Cached files count as free."""
    on_host = 1024 * _counters(root / "proc/meminfo").get("MemAvailable", 2**50)
    return min([on_host, *(limit - used for limit, used in _cgroups(root))])


def used_bytes(pid: int) -> int:
    """A process's anonymous memory, resident or swapped. Mapped files do not count."""
    # Read for every case, so only these lines are parsed.
    status = _read(Path(f"/proc/{pid}/status"))
    return 1024 * sum(map(int, re.findall(r"\n(?:RssAnon|VmSwap):\s+(\d+)", status)))


def oom_kills() -> int:
    """How many processes Linux has killed for lack of memory, in any cgroup."""
    # Read for every case, so only this line is parsed.
    found = re.search(r"\noom_kill (\d+)", _read(Path("/proc/vmstat")))
    return int(found[1]) if found else 0


def be_first_oom_victim() -> None:
    """Asks Linux to kill this process or its children, and not the service, when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def return_freed_memory() -> None:
    gc.collect()
    # Only glibc has malloc_trim.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the usage of this process's cgroup and of each ancestor that has a limit."""
    for controller, name in re.findall(r"^\d+:(memory|):/(.*)$", _read(root / "proc/self/cgroup"), re.M):
        mount, limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        # A container may see its own group at the top, whatever the name says.
        for group in (PurePosixPath(name), *PurePosixPath(name).parents):
            folder = root / "sys/fs/cgroup" / mount / group
            if (limit := _read(folder / limit_file).strip()).isdigit():
                counters = _counters(folder / "memory.stat")
                cached = sum(counters.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
                yield int(limit), int(_read(folder / usage_file) or 0) - cached


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.M)}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
