"""DeepSpeed's hooks, against values worked out here. test_with_deepspeed.py runs the same script on DeepSpeed."""

from ast import literal_eval

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.hooks import HOOKS, analyzer, hooked, remainders, value
from support.live_ranks import on_live_ranks

from speed_strategy.data import DataAnalyzer, NearDuplicate, open_metric, open_total
from speed_strategy.data.analysis import write_metric
from speed_strategy.data.rows import write_rows

VALUES = torch.randint(0, 300, (1001,), generator=torch.Generator().manual_seed(0))
IDS = np.random.default_rng(0).permutation(len(VALUES))
ONE = {"workers": 1, "threads": 1}


class Builder(list):
    add_item = list.append

    def __init__(self, prefix, dtype):
        self.prefix = prefix

    def end_document(self):
        pass

    def finalize(self, index):
        write_rows(self.prefix, torch.cat(self).numpy(), np.array([len(row) for row in self]))


@pytest.mark.parametrize("keys", [["init"], ["update"], ["finalize"], ["init", "update", "finalize"]], ids="+".join)
def test_a_hook_replaces_its_step_and_the_others_work_with_it(tmp_path, keys):
    hooked(DataAnalyzer, VALUES, tmp_path, keys, IDS, Builder)
    values = open_metric(tmp_path, "m").values
    expected = value(VALUES) + 10 * ("update" in keys)
    assert (values if "update" in keys else values[IDS]).tolist() == expected.tolist()
    total = (remainders(VALUES) + 4000 * ("init" in keys)) * (2 if "finalize" in keys else 1)
    assert open_total(tmp_path, "sum").tolist() == total.tolist()


def test_a_custom_reduce_finds_each_threads_range_in_deepspeeds_files(tmp_path):
    hooked(DataAnalyzer, VALUES, tmp_path, ["reduce"])
    count, names, _, reducers, parts = literal_eval((tmp_path / "report.txt").read_text())
    assert (count, names, reducers) == (1001, ["m", "sum"], 3)
    assert parts == [(len(part), part.sum()) for part in value(VALUES).split([250, 250, 250, 251])]


def test_hooks_need_no_metrics_and_dict_batches_get_their_true_positions(tmp_path):
    calls = []
    hooks = {f"custom_map_{key}": lambda *given: calls.append(given) or "state" for key in list(HOOKS)[:3]}
    dataset = [{"x": number} for number in range(7)]
    DataAnalyzer(dataset, batch_size=3, save_path=tmp_path, custom_reduce=lambda *_: None, **hooks).run_map_reduce()
    assert [(call[0]["x"][0], *call[4:]) for call in calls[1:-1]] == [(start, "state", start) for start in (0, 3, 6)]
    assert calls[-1] == ((), (), "state")


def test_ranks_are_the_workers(tmp_path):
    def run():
        analyzer(DataAnalyzer, VALUES, tmp_path, ["update"], **ONE).run_map_reduce(dist.group.WORLD)
        return open_metric(tmp_path, "m").values.tolist()

    assert on_live_ranks(2, run) == [(value(VALUES) + 10).tolist()] * 2
    assert (tmp_path / "m" / "worker1_thread0").is_dir()


def test_what_an_earlier_run_left_is_not_taken_for_a_result(tmp_path):
    def run(dataset, worker):
        return analyzer(DataAnalyzer, dataset, tmp_path, ["update"], worker=worker, threads=1)

    run(VALUES, 0).run_map()
    with pytest.raises(RuntimeError, match="Thread 0 of worker 1 has left no sample_to_metric"):
        run(VALUES, 0).run_reduce()
    run(VALUES + 1, 1).run_map()
    with pytest.raises(RuntimeError, match="Thread 0 of worker 0 has not finished with this dataset"):
        run(VALUES + 1, 0).run_reduce()
    run(VALUES + 1, 0).run_map()
    run(VALUES + 1, 0).run_reduce()
    assert open_metric(tmp_path, "m").values.tolist() == (value(VALUES + 1) + 10).tolist()
    with pytest.raises(ValueError, match="different dataset"):
        open_metric(tmp_path, "m").check(VALUES)


def test_a_custom_reduce_may_replace_a_result_of_ours(tmp_path):
    write_metric(tmp_path, "m", [1, 2])
    write_metric(tmp_path / "new", "m", [4, 3])

    def reduce(*_):
        for path in tmp_path.glob("new/m/*.[bi][id][nx]"):
            path.replace(tmp_path / "m" / path.name)

    hooks = {f"custom_map_{key}": lambda *_: None for key in list(HOOKS)[:3]}
    DataAnalyzer([5, 6], save_path=tmp_path, custom_reduce=reduce, **hooks).run_map_reduce()
    assert open_metric(tmp_path, "m").values.tolist() == [4, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_map_init": [1]}, "custom_map_init must be a function"),
        ({"metric_functions": []}, "metric_functions needs an entry for each"),
        ({"metric_functions": [NearDuplicate()]}, "can't be called on a batch"),
        ({"metric_dtypes": [torch.uint8]}, "uint8 can't hold"),
    ],
)
def test_what_cannot_work_with_hooks_is_named(tmp_path, options, message):
    lists = {"metric_names": ["m"], "metric_functions": [abs], "metric_types": ["single_value_per_sample"]}
    options = {**lists, "metric_dtypes": [torch.int64], "custom_reduce": print, **options}
    with pytest.raises((TypeError, ValueError), match=message):
        DataAnalyzer(VALUES[:, None], save_path=tmp_path, **options).run_map()
