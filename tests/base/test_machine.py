import pytest

from lorakit.base import machine

GIB = 2**30
VERSION_2 = {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": str(3 * GIB)}
VERSION_1 = {
    "cpu,cpuacct/pod/app/cpu.cfs_quota_us": "100000",
    "cpu,cpuacct/pod/app/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": str(3 * GIB),
}


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/pod/app", VERSION_2), ("4:memory:/pod/app\n1:cpu,cpuacct:/pod/app", VERSION_1)]
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.usable_cores() == 1
    assert machine.available_memory() < 3 * GIB
