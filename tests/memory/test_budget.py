import pytest

from speed_strategy.memory.budget import room_in_cgroups
from speed_strategy.sizes import parse_size


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n", encoding="utf-8")


def test_a_parent_groups_limit_counts_and_idle_cache_is_free(tmp_path):
    job, step = "sys/fs/cgroup/slurm/job", "sys/fs/cgroup/slurm/job/step"
    files = {"proc/self/cgroup": "0::/slurm/job/step"}
    for folder, limit in ((job, 1000), (step, "max")):
        files |= {f"{folder}/memory.max": limit, f"{folder}/memory.current": 700}
        files[f"{folder}/memory.stat"] = "anon 500\ninactive_file 150"
    write(tmp_path, files)
    assert list(room_in_cgroups(tmp_path)) == [450]


def test_a_version_1_container_sees_its_own_group_at_the_root(tmp_path):
    own = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 300, "memory.stat": "total_inactive_file 50"}
    write(tmp_path, {"proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a"})
    write(tmp_path / "sys/fs/cgroup/memory", own)
    assert list(room_in_cgroups(tmp_path)) == [750]


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert not list(room_in_cgroups(tmp_path))


@pytest.mark.parametrize(("text", "size"), [("24GiB", 24 * 2**30), (" 1.5 gb", 1_500_000_000), (4096, 4096)])
def test_sizes_are_read_as_written(text, size):
    assert parse_size("limit", text) == size


@pytest.mark.parametrize("text", ["24", "GB", "0GB", "-1GB", "1e400GB", "24 GiBs", 0])
def test_a_size_needs_a_unit_and_to_be_positive(text):
    with pytest.raises(ValueError, match="limit must be a size above 0"):
        parse_size("limit", text)
