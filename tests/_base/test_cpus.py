"""The default number of threads follows the CPU affinity and any Linux cgroup quota."""

import pytest

from npyolox._base import cpus

CPUS_IN_AFFINITY_MASK = 16


# A quota is the microseconds of CPU time that may be used in each period, so quota / period is a
# number of CPUs. Version 2 of cgroups stores "quota period" in one file, and version 1 has a file
# for each of the two. `process_cgroups_text` stands for /proc/self/cgroup, in the form
# "id:controllers:path", and `cgroup_files` maps each file under /sys/fs/cgroup to its text.
@pytest.mark.parametrize(
    ("process_cgroups_text", "cgroup_files", "expected_cpus"),
    [
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 3, id="version 2, rounded up"),
        pytest.param(
            "0::/", {"cpu.max": "max 100000"}, CPUS_IN_AFFINITY_MASK, id="version 2, no quota"
        ),
        pytest.param(
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"},
            1,
            id="version 2, quota of a parent",
        ),
        pytest.param(
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
            id="version 1, in a container",
        ),
        pytest.param(
            "3:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
            id="version 1, folder name lists the controllers in reverse",
        ),
        pytest.param(
            "3:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            CPUS_IN_AFFINITY_MASK,
            id="version 1, no quota",
        ),
    ],
)
def test_the_cpu_count_follows_the_affinity_and_the_quota(
    tmp_path, monkeypatch, process_cgroups_text, cgroup_files, expected_cpus
):
    process_cgroups_file = tmp_path / "process-cgroups"
    process_cgroups_file.write_text(process_cgroups_text + "\n")
    for name, text in cgroup_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpus, "_PROCESS_CGROUPS_FILE", process_cgroups_file)
    affinity_mask = range(CPUS_IN_AFFINITY_MASK)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: affinity_mask, raising=False)
    assert cpus.usable_cpus() == expected_cpus
