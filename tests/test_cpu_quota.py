import pytest
import torch

from monai_ext import background
from monai_ext.devices import apply_cpu_quota

V1_MEMBERSHIP = "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "environment", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, None, 3),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, "64", 64),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None, 64),
        ("0::/pod/app\n", {"pod/cpu.max": "10000 100000\n", "pod/app/cpu.max": "max 100000\n"}, None, 1),
        (
            V1_MEMBERSHIP,
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "50000\n"},
            None,
            4,
        ),
        (
            V1_MEMBERSHIP,
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "50000\n"},
            None,
            64,
        ),
        (None, {}, None, 64),
    ],
)
def test_thread_count_follows_cgroup_quota(tmp_path, monkeypatch, membership, files, environment, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(background, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(background, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if environment:
        monkeypatch.setenv("OMP_NUM_THREADS", environment)
    thread_counts = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    apply_cpu_quota()
    assert thread_counts[-1] == expected
