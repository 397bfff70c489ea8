"""Count the CPUs that this process may use. The count sets the default number of threads.

``os.cpu_count`` counts all the CPUs of the machine. A process may be limited to fewer by its CPU
affinity or, in a Linux container, by the CPU quota of a control group (cgroup).
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

# The folder in which Linux presents each cgroup as a subfolder with files of settings.
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The file that lists the cgroups of this process, in lines of the form "id:controllers:path".
_PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """Return the number of CPUs in the affinity mask, or the cgroup quota if it is lower."""
    if hasattr(os, "sched_getaffinity"):
        cpu_count: int | None = len(os.sched_getaffinity(0))
    else:
        cpu_count = os.cpu_count()
    return min([cpu_count or 1, *_find_cgroup_quotas()])


def _find_cgroup_quotas() -> Iterator[int]:
    """Yield every CPU quota that applies to this process, rounded up to whole CPUs."""
    if not _PROCESS_CGROUPS_FILE.exists():
        return
    for line in _PROCESS_CGROUPS_FILE.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", maxsplit=2)
        # A controller manages one resource. Version 1 of cgroups has a line for each set of
        # controllers, such as "cpu,cpuacct" or "memory". Version 2 has a single line, whose list of
        # controllers is empty.
        is_version_1 = controllers != ""
        if is_version_1 and "cpu" not in controllers.split(","):
            continue
        for folder in _list_cgroup_folders(controllers, cgroup_path):
            quota = _read_quota(folder, is_version_1)
            if quota is not None:
                yield quota


def _list_cgroup_folders(controllers: str, cgroup_path: str) -> list[Path]:
    """Return the folders that may hold the settings of a cgroup or of one of its ancestors.

    The ancestors are included because their quotas limit the cgroup too.
    """
    # In version 1 the top folder is named after the controllers, but their order may differ:
    # "cpuacct,cpu" may be mounted as "cpu,cpuacct". In version 2 `controllers` is empty.
    sorted_controllers = ",".join(sorted(controllers.split(",")))
    cgroup = Path(cgroup_path.lstrip("/"))
    folders = []
    for top_folder in {controllers, sorted_controllers}:
        for subfolder in [cgroup, *cgroup.parents]:
            folders.append(_CGROUP_ROOT / top_folder / subfolder)
    return folders


def _read_quota(folder: Path, is_version_1: bool) -> int | None:
    """Return a cgroup's quota in CPUs, or None if the cgroup does not exist or has no quota.

    Linux states a quota as the microseconds of CPU time that the cgroup may use in each period.
    """
    try:
        if is_version_1:
            quota_text = (folder / "cpu.cfs_quota_us").read_text()
            period_text = (folder / "cpu.cfs_period_us").read_text()
        else:
            quota_text, period_text = (folder / "cpu.max").read_text().split()
        quota_us = int(quota_text)
        period_us = int(period_text)
    except (OSError, ValueError):  # Version 2 writes "max", not a number, if there is no quota.
        return None
    if quota_us <= 0:  # Version 1 writes -1 if there is no quota.
        return None
    return math.ceil(quota_us / period_us)
