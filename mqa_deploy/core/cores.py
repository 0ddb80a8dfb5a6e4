"""How many CPU cores this process may keep busy. In a container, libraries see all of the host's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC_FOLDER = Path("/proc/self")
CPU_FOLDER = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Within the CPU affinity, and the quota of every control group that holds this process."""
    quotas = [math.ceil(quota) for folder in _cgroup_folders() if (quota := _quota(folder))]
    return min([len(_allowed_cores()), *quotas])


def default_threads() -> int | None:
    """None where the whole machine is ours, since each library then has the better choice."""
    usable = usable_cores()
    if usable >= (os.cpu_count() or 1):
        return None
    # Like the libraries, count hyper-threads as one core: a second thread on it does not pay.
    physical = {_read(CPU_FOLDER / f"cpu{core}/topology/thread_siblings_list") or core for core in _allowed_cores()}
    return min(usable, len(physical))


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cgroup_folders() -> Iterator[Path]:
    """This process's group and those above it, as far as they are mounted here."""
    for line in _read(PROC_FOLDER / "cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):  # version 2 names no controllers
            continue
        for root, mount_point in _mounts("cgroup" if controllers else "cgroup2"):
            # A container often has its own group mounted, under the host's name for it.
            below = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
            yield from (mount_point / folder for folder in (below, *below.parents))


def _mounts(file_system: str) -> Iterator[tuple[str, Path]]:
    """For each mount of that type, the folder of it that is mounted, and where."""
    for line in _read(PROC_FOLDER / "mountinfo").splitlines():
        place, _, source = line.partition(" - ")
        if source.startswith(f"{file_system} "):
            root, mount_point = place.split()[3:5]
            yield root, Path(mount_point)


def _quota(folder: Path) -> float | None:
    """In cores. Version 2 writes "max" for no limit, and version 1 writes -1."""
    fields = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    if len(fields) != 2 or not all(field.isdecimal() and int(field) > 0 for field in fields):
        return None
    return int(fields[0]) / int(fields[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
