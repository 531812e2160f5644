"""Made-up machines, read from made-up /sys and /proc trees."""

import random

import pytest

from speed_strategy.hosts.cores import Allowance, divide
from speed_strategy.hosts.topology import format_numbers, parse_cpus, read_cores, read_limits


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def machine(root, nodes, siblings=2, more=None):
    """`nodes` has each core's NUMA node. As on x86, core `i` of `n` has the logical CPUs `i` and `i + n`."""
    cpus = [range(core, siblings * len(nodes), len(nodes)) for core in range(len(nodes))]
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": format_numbers(own) for own in cpus for cpu in own}
    for node in {*nodes, 9}:  # Node 9 has only memory.
        own = (cpu for core, where in enumerate(nodes) if where == node for cpu in cpus[core])
        files[f"system/node/node{node}/cpulist"] = format_numbers(own)
    write(root / "sys/devices", files | (more or {}))

    def allowance(mask="", **options):
        allowed = parse_cpus(mask) or range(siblings * len(nodes))
        return Allowance(cores=read_cores(frozenset(allowed), root), **options)

    return allowance


def outcome(ranks):
    division = divide(ranks)
    shares = division.shares and [format_numbers(cpu for core in own for cpu in core.cpus) for own in division.shares]
    return division.threads, shares


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return machine(tmp_path_factory.mktemp("root"), [0] * 8 + [1] * 8)


@pytest.mark.parametrize(
    ("mask", "ranks", "threads", "shares"),
    [
        ("0-31", 1, 16, None),
        ("0-31", 2, 8, ["0-7,16-23", "8-15,24-31"]),
        ("0-31", 4, 4, ["0-3,16-19", "4-7,20-23", "8-11,24-27", "12-15,28-31"]),
        # Two ranks on one node would have 4 cores each.
        ("0-31", 3, 5, ["0-4,16-20", "5-9,21-25", "10-15,26-31"]),
        ("0-31", 17, 1, None),
        ("4-11", 2, 4, ["4-7", "8-11"]),
        ("0-1,16-17", 2, 1, ["0,16", "1,17"]),
        ("0,16", 2, 1, None),
        ("4-15", 3, 4, ["4-7", "8-11", "12-15"]),
        ("0-14", 2, 7, ["0-7", "8-14"]),
        ("0-8", 2, 4, ["0-3", "4-8"]),
    ],
)
def test_ranks_get_whole_cores_by_node_within_the_mask(two_sockets, mask, ranks, threads, shares):
    assert outcome([two_sockets(mask)] * ranks) == (threads, shares)


def test_nodes_that_alternate_are_not_mixed(tmp_path):
    assert outcome([machine(tmp_path, [0, 1] * 4, siblings=1)()] * 2) == (4, ["0,2,4,6", "1,3,5,7"])


@pytest.mark.parametrize(
    ("masks", "threads"),
    [
        (["0-7,16-23", "8-15,24-31"], 8),
        (["0-7", "0-7", "8-15", "8-15"], 4),
        (["0-3", "16-19"], 2),
        (["0,16", "1,17"], 1),
        (["0-11", "4-15"], 8),
    ],
    ids=["a socket each", "two to a socket", "siblings", "a core each", "overlapping"],
)
def test_a_launchers_binding_stays(two_sockets, masks, threads):
    assert outcome([two_sockets(mask) for mask in masks]) == (threads, None)


@pytest.mark.parametrize("more", [{"cpu_atom/cpus": "4-7"}, {"system/cpu/cpu7/cpu_capacity": 446}])
def test_no_rank_is_bound_to_slow_cores(tmp_path, more):
    assert outcome([machine(tmp_path, [0] * 8, siblings=1, more=more)()] * 2) == (4, None)


def test_without_linuxs_files_threads_are_divided_by_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 16 if logical else 8)
    allowance = Allowance(
        cores=read_cores(frozenset(range(16)), tmp_path), limits=read_limits(tmp_path), can_bind=False
    )
    assert outcome([allowance] * 2) == (4, None)


@pytest.mark.parametrize(
    ("limits", "threads"),
    [
        ([{"pod": 4}] * 2, 2),
        ([{"pod": 5.5}] * 2, 2),
        ([{"pod": 0.5}] * 2, 1),
        ([{"pod": 64}] * 2, 8),
        ([{"one": 3}, {"other": 3}], 3),
        ([{"one": 6, "job": 8}, {"other": 6, "job": 8}], 4),
    ],
)
def test_a_time_limit_lowers_threads_and_leaves_all_cores(two_sockets, limits, threads):
    assert outcome([two_sockets(limits=each) for each in limits]) == (threads, ["0-7,16-23", "8-15,24-31"])


def test_any_machine_is_shared_out_whole_and_fairly(tmp_path):
    draw = random.Random(0)
    for index in range(10):
        nodes = [node for node in range(draw.randint(1, 4)) for _ in range(draw.randint(1, 12))]
        draw.shuffle(nodes)
        allowance = machine(tmp_path / str(index), nodes)
        for _ in range(5):
            rank = allowance(format_numbers(draw.sample(range(2 * len(nodes)), draw.randint(1, 2 * len(nodes)))))
            for count in range(2, len(rank.cores) + 1):
                division = divide([rank] * count)
                assert len(division.shares) == count
                assert tuple(core for share in division.shares for core in share) == rank.cores
                assert division.threads == min(map(len, division.shares)) >= len(rank.cores) // count * 7 / 8


V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "31 24 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {} /sys/fs/cgroup/cpu\\040time rw - cgroup cgroup rw,cpu,cpuacct"
)


def quota(folder, microseconds):
    return {f"cpu time/{folder}/cpu.cfs_quota_us": microseconds, f"cpu time/{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "expected"),
    [
        ("0::/", V2.format("/"), {"cpu.max": "250000 100000"}, [2.5]),
        ("0::/a/b/c", V2.format("/"), {"a/b/c/cpu.max": "max 1", "a/b/cpu.max": "8 1", "a/cpu.max": "3 1"}, [8, 3]),
        ("0::/a", V2.format("/"), {"b/cpu.max": "100 100"}, []),
        ("0::/../other", V2.format("/"), {"cpu.max": "100 100"}, []),
        ("3:cpuset:/b\n2:cpu,cpuacct:/a:1/b\n0::/", V1.format("/"), quota("a:1", 10**5) | quota("a:1/b", -1), [2]),
        ("2:cpu,cpuacct:/docker/f00/b", V1.format("/docker/f00"), quota(".", 10**5) | quota("b", 25000), [0.5, 2]),
        ("2:cpu,cpuacct:/a", V1.format("/b"), quota(".", 10**5), []),
    ],
    ids=["container", "nested", "another's", "outside", "v1 nested", "v1 container", "v1 another's"],
)  # fmt: skip
@pytest.mark.skipif("sys.platform == 'win32'", reason="Windows allows no colon in a name")
def test_limits_are_read_from_every_group_around_the_process(tmp_path, groups, mounts, files, expected):
    write(tmp_path, {"proc/self/cgroup": groups, "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/a rw\n{mounts}"})
    write(tmp_path / "sys/fs/cgroup", files)
    assert list(read_limits(tmp_path).values()) == expected
