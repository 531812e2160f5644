import multiprocessing
import os
import signal
import sys
import time
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from support.analyses import DEEPSPEED, ROWS, OpensOnce, contents, length, padded, write_pair
from support.live_ranks import on_live_ranks
from support.ranks import on_ranks, outcomes_on_ranks, rank

from speed_strategy.data import DataAnalyzer, IndexedDataset, SequenceLength, fingerprint, open_metric
from speed_strategy.data.analyzer import workers

BUILT_IN = ["seqlen", "vocab_rarity", "token_counts"]
THEIRS = DEEPSPEED / "distributed_analyzer_1rank"
forks = pytest.mark.skipif(sys.platform != "linux", reason="the metrics are closures, which only a fork can pass on")


def analyzer(folder, function, **options):
    """Over the numbers up to 640, in 64 shards of two batches."""
    options = {"metric_names": ["m"], "metric_functions": [function], "batch_size": 5, "progress": False, **options}
    return DataAnalyzer(torch.arange(640), save_path=folder, **options)


def doubling(seen=None, stop_at=-1, stop=None):
    def function(batch):
        if stop_at in batch:
            stop()
        if seen is not None:
            seen.extend(batch.tolist())
        return batch * 2

    return function


def interrupt():
    raise KeyboardInterrupt


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stopped_at_325(folder):
    with pytest.raises(KeyboardInterrupt):
        analyzer(folder, doubling(stop_at=325, stop=interrupt)).run_map_reduce()


def is_doubled(folder):
    return open_metric(folder, "m").values.tolist() == list(range(0, 1280, 2))


@pytest.mark.parametrize(
    ("method", "threads"),
    [(workers.START_METHOD, 3), ("spawn", 2)],
)
def test_processes_give_deepspeeds_bytes_and_one_progress_bar(tmp_path, monkeypatch, capsys, method, threads):
    monkeypatch.setattr(workers, "START_METHOD", method)
    dataset = IndexedDataset(write_pair(tmp_path / "tokens", ROWS, "u2", 8))
    names = BUILT_IN if method == "fork" else ["seqlen"]
    DataAnalyzer(dataset, metric_names=names, save_path=tmp_path, num_threads=threads).run_map_reduce()
    assert contents(tmp_path) == {key: value for key, value in contents(THEIRS).items() if key.startswith((*names,))}
    assert "200/200" in capsys.readouterr().err.splitlines()[-1]


@forks
def test_specific_threads_run_only_their_share(tmp_path):
    analyzer(tmp_path, doubling(), num_threads=2, specific_threads=[1]).run_map()
    with pytest.raises(RuntimeError, match="no result for samples 0 to 9"):
        analyzer(tmp_path, doubling()).run_reduce()
    analyzer(tmp_path, doubling(), num_threads=2, specific_threads=[0]).run_map()
    analyzer(tmp_path, doubling()).run_reduce()
    assert is_doubled(tmp_path)


def test_workers_may_outnumber_samples(tmp_path):
    options = {"metric_names": ["seqlen"], "save_path": tmp_path, "num_workers": 5, "progress": False}
    for worker_id in range(5):
        DataAnalyzer([[1, 2], [3]], worker_id=worker_id, **options).run_map()
    DataAnalyzer([[1, 2], [3]], **options).run_reduce()
    assert open_metric(tmp_path, "seqlen").values.tolist() == [2, 1]


def test_one_of_several_workers_cannot_count_tokens_alone(tmp_path):
    with pytest.raises(ValueError, match="Analyse 'token_counts' first"):
        DataAnalyzer(ROWS, num_workers=2, metric_names=["vocab_rarity"], save_path=tmp_path).run_map()


@forks
@pytest.mark.parametrize(
    ("stop", "error", "message"),
    [
        (die, RuntimeError, "process 0 was killed by signal 9.*run the analysis again to resume"),
        (lambda: os._exit(0), RuntimeError, "process 0 died with exit status 0"),
        (lambda: {}["label"], KeyError, "label"),
    ],
)
def test_a_failed_process_is_an_error_and_its_shards_are_kept(tmp_path, stop, error, message):
    children = set(multiprocessing.active_children())
    with pytest.raises(error, match=message):
        analyzer(tmp_path, doubling(stop_at=325, stop=stop), num_threads=2).run_map_reduce()
    assert set(multiprocessing.active_children()) == children
    with pytest.raises(FileNotFoundError, match="unfinished"):
        open_metric(tmp_path, "m")
    seen = []
    analyzer(tmp_path, doubling(seen), reuse=True).run_map_reduce()
    assert is_doubled(tmp_path)
    assert not {*range(5, 320, 20)} & {*seen}


@forks
def test_a_killed_analysis_takes_its_processes_along_and_resumes(tmp_path):
    def kill_parent():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    doomed = analyzer(tmp_path, doubling(stop_at=325, stop=kill_parent), num_threads=2)
    process = multiprocessing.get_context("fork").Process(target=doomed.run_map_reduce)
    process.start()
    process.join(30)
    assert process.exitcode == -signal.SIGKILL
    seen = []
    analyzer(tmp_path, doubling(seen), reuse=True).run_map_reduce()
    assert is_doubled(tmp_path)
    assert not {*range(5, 320, 20)} & {*seen}
    try:
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return


@pytest.mark.parametrize(("reuse", "again"), [(True, 0), (False, 320)])
def test_a_resumed_run_computes_what_is_left(tmp_path, reuse, again):
    stopped_at_325(tmp_path)
    seen = []
    analyzer(tmp_path, doubling(seen), reuse=reuse).run_map_reduce()
    assert seen[again:] == list(range(320, 640))
    assert is_doubled(tmp_path)
    assert not [path for path in (tmp_path / "m").iterdir() if path.is_dir()]


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=forks)])
def test_the_shards_of_a_changed_function_are_not_used(tmp_path, threads):
    stopped_at_325(tmp_path)
    seen = []
    changed = analyzer(tmp_path, lambda batch: doubling(seen)(batch) + (batch == 17), num_threads=threads)
    with pytest.warns(UserWarning, match="starts again.*reuse=True"):
        changed.run_map_reduce()
    assert open_metric(tmp_path, "m").values.tolist() == [2 * number + (number == 17) for number in range(640)]
    assert bool(seen) == (threads == 1)


@pytest.mark.parametrize("kind", ["list", "tokens", "large tokens"])
def test_the_shards_of_a_changed_sample_are_not_used(tmp_path, monkeypatch, kind):
    def run(rows):
        if kind != "list":
            rows = IndexedDataset(prefix := write_pair(tmp_path / "tokens", rows, "u2", 8))
            for end in ("bin", "idx"):
                os.utime(f"{prefix}.{end}", (0, 0))
        metric = {"metric_names": ["m"], "metric_functions": [SequenceLength(pad_id=0)]}
        return DataAnalyzer(rows, save_path=tmp_path, progress=False, **metric)

    if kind == "large tokens":
        monkeypatch.setattr(fingerprint, "_MOST_BYTES_HASHED", 100)
    rows = [[1, 2] for _ in range(640)]
    run(rows).run_map()
    probed = fingerprint.Fingerprint.of(rows).positions
    rows[next(place for place in range(15, 640, 10) if place not in probed)][1] = 0
    with pytest.warns(UserWarning, match="starts again") if kind == "list" else nullcontext():
        run(rows).run_map_reduce()
    assert open_metric(tmp_path, "m").values.tolist() == np.count_nonzero(rows, axis=1).tolist()


def test_a_built_in_metric_of_arrays_resumes_unasked(tmp_path):
    options = {"metric_names": ["seqlen"], "save_path": tmp_path, "progress": False}
    DataAnalyzer(padded(), num_workers=2, **options).run_map()
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.npz")}
    DataAnalyzer(padded(), **options).run_map()
    assert written and written == {path: path.stat().st_mtime_ns for path in written}


def test_damaged_shards_are_computed_again_and_run_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    stopped_at_325(tmp_path)
    (folder,) = tmp_path.glob("m/shards-*")
    (folder / "1.npz").write_bytes(b"")
    (folder / "2.npz").write_bytes((folder / "2.npz").read_bytes()[:200])
    (folder / "3.npz").write_bytes(bytes(500))
    np.savez(folder / "4.npz", result=np.array([Planted()]))
    analyzer(tmp_path, doubling(), reuse=True).run_map_reduce()
    assert is_doubled(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_files_too_large_to_hash_are_reused_until_they_are_touched(tmp_path, monkeypatch):
    def run():
        return DataAnalyzer(IndexedDataset(prefix), metric_names=["seqlen"], save_path=tmp_path).run_map_reduce()

    monkeypatch.setattr(fingerprint, "_MOST_BYTES_HASHED", 100)
    prefix = write_pair(tmp_path / "tokens", ROWS, "u2", 8)
    assert [run(), run()] == [["seqlen"], []]
    os.utime(f"{prefix}.bin", (0, 0))
    assert [run(), run()] == [["seqlen"], []]


def test_ranks_share_the_work_or_wait_for_the_one_that_does_it(tmp_path):
    def run():
        options = {"num_workers": 2, "worker_id": rank()}
        DataAnalyzer(ROWS, metric_names=BUILT_IN, save_path=tmp_path / "built-in", **options).run_map_reduce()
        seen = []
        analyzer(tmp_path, doubling(seen)).run_map_reduce(dist.group.WORLD)
        ready = is_doubled(tmp_path)
        metric = {"metric_names": ["m"], "metric_functions": [SequenceLength(pad_id=0)]}
        computed = DataAnalyzer(padded(), save_path=tmp_path / "each", **metric).run_map_reduce()
        return (
            seen,
            ready and open_metric(tmp_path / "each", "m").values.tolist() == length(padded()).tolist(),
            computed,
        )

    seen, ready, computed = zip(*on_ranks(2, run), strict=True)
    assert seen == (list(range(320)), list(range(320, 640)))
    assert ready == (True, True)
    assert sorted(computed) == [[], ["m"]]
    assert contents(tmp_path / "built-in") == contents(THEIRS)


FAULTS = {
    "'m' is NaN for sample 400": lambda: analyzer("out", lambda batch: (batch - 400) / (batch - 400)),
    "Give every rank the whole dataset": lambda: DataAnalyzer(
        ROWS[rank() :: 2], metric_names=["seqlen"], save_path="out"
    ),
    "a save_path that all share": lambda: analyzer(f"unshared-{rank()}", doubling()),
    "the process group has 2 ranks": lambda: analyzer("out", doubling(), num_workers=3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_on_one_rank_is_an_error_on_all(message):
    def run():
        with pytest.raises((ValueError, RuntimeError), match=message):
            FAULTS[message]().run_map_reduce(dist.group.WORLD)

    on_live_ranks(2, run)


def test_a_dead_rank_is_an_error_and_one_process_finishes_its_work(tmp_path):
    def run():
        analyzer(tmp_path, doubling(stop_at=605, stop=lambda: os._exit(3)), num_workers=2).run_map_reduce()

    (_, first), (_, second) = outcomes_on_ranks(2, run)
    assert "Another rank died" in first
    assert second == "died with status 3"
    seen = []
    analyzer(tmp_path, doubling(seen), reuse=True).run_map_reduce()
    assert seen == list(range(600, 640))
    assert is_doubled(tmp_path)


def test_with_processes_only_they_read_the_dataset(tmp_path):
    dataset = OpensOnce(ROWS)
    DataAnalyzer(dataset, metric_names=BUILT_IN, save_path=tmp_path, num_threads=2, progress=False).run_map_reduce()
    assert dataset.opened_by is None
    metric = open_metric(tmp_path, "seqlen")
    assert metric.values.tolist() == list(map(len, ROWS))
    assert metric.fingerprint == fingerprint.Fingerprint.of(ROWS)
