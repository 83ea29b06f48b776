import pytest

from onnxmill.errors import BadInputError
from onnxmill.system.resources import available_memory, parse_size, usable_cores

V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "10\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "5000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 3000\ninactive_file 2000\n",
}
# Docker with cgroup v1 mounts the container's own group as the root.
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 2000\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_count(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 6000)


@pytest.mark.parametrize(
    ("policy", "nodes"),
    [("bind:1", 1), ("bind=static:0,2-3", 3), ("default", 0), ("prefer:1", 0), ("bind:9", 0)],
)
def test_memory_is_that_of_the_nodes_it_is_bound_to(tmp_path, policy, nodes):
    sizes = {"MemTotal": 900, "MemFree": 10, "Active(file)": 2, "Inactive(file)": 3, "Active": 70}
    files = {
        f"sys/devices/system/node/node{node}/meminfo": "".join(
            f"Node {node} {key}:   {size} kB\n" for key, size in sizes.items()
        )
        for node in range(4)
    }
    files["proc/self/numa_maps"] = f"55a0261b1000 {policy} file=/usr/bin/python3 mapped=2 N0=2\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    available = available_memory(tmp_path)
    assert available == nodes * 15 * 1024 if nodes else available > 10**7


def test_without_cgroups_or_affinity_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    assert usable_cores(tmp_path) == 6
    assert available_memory(tmp_path) > 10**7


@pytest.mark.parametrize(
    ("text", "count"),
    [("8GB", 8 * 10**9), (" 1.5 GiB", 3 << 29), ("270m", 270 * 10**6), ("12", 12), (12, 12)],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "0", "8 gigs", "1,5GB", "9" * 400])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(BadInputError, match="8GB"):
        parse_size(text)
