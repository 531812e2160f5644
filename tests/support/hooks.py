"""A script for DeepSpeed's analyzer. Each hook can replace its step alone, and changes the result in its own way."""

import csv
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

from speed_strategy.data import IndexedDataset


def init(thread, names, types, dtypes, save_path, worker, *, builder):
    values, total = (f"{save_path}/{name}/worker{worker}_thread{thread}/{name}" for name in names)
    for prefix in (values, total):
        os.makedirs(os.path.dirname(prefix), exist_ok=True)
    per_sample = {
        "sample_to_metric_fname": f"{values}_sample_to_metric",
        "sample_to_metric_builder": builder(f"{values}_sample_to_metric", dtypes[0]),
        "metric_to_sample_fname": f"{values}_metric_to_sample",
        "metric_to_sample_dict": defaultdict(list),
    }
    return [per_sample, {"metric_value": torch.full((7,), 1000), "metric_value_fname": f"{total}_metric_value"}]


def update(batch, types, dtypes, functions, results, start):
    for position, value in enumerate(functions[0](batch) + 10, start):
        results[0]["sample_to_metric_builder"].add_item(value.reshape(-1))
        results[0]["metric_to_sample_dict"][value.item()].append(position)
    total = results[1]["metric_value"]
    results[1]["metric_value"] = functions[1](batch) + (0 if total is None else total)


def finalize(types, dtypes, results, *, builder):
    per_sample, total = results
    doubled = builder(total["metric_value_fname"], dtypes[1])
    doubled.add_item(total["metric_value"] * 2)
    for each, prefix in (
        (doubled, total["metric_value_fname"]),
        (per_sample["sample_to_metric_builder"], per_sample["sample_to_metric_fname"]),
    ):
        each.end_document()
        each.finalize(f"{prefix}.idx")
    for value, ids in per_sample["metric_to_sample_dict"].items():
        with open(f"{per_sample['metric_to_sample_fname']}_{value}.csv", "a", newline="") as file:
            csv.writer(file).writerows([ids] if ids else [])


def reduce(dataset, names, types, save_path, workers, threads, reducers):
    parts = (f"{save_path}/m/worker{w}_thread{t}/m_sample_to_metric" for w in range(workers) for t in range(threads))
    sums = [(len(rows), int(rows.flat.sum())) for rows in map(IndexedDataset, parts)]
    Path(save_path, "report.txt").write_text(repr([len(dataset), names, types, reducers, sums]))


HOOKS = {"init": init, "update": update, "finalize": finalize, "reduce": reduce}


def value(batch):
    return batch.clamp(max=150) // 50


def remainders(batch):
    return torch.bincount(batch % 7, minlength=7)


def analyzer(kind, dataset, folder, keys, ids=None, builder=None, worker=0, workers=2, threads=2):
    """With every argument by position."""
    hooks = {**HOOKS, "init": partial(init, builder=builder), "finalize": partial(finalize, builder=builder)}
    types = ["single_value_per_sample", "accumulate_value_over_samples"]
    lists = ["m", "sum"], [value, remainders], types, [torch.int64] * 2
    chosen = (hook if key in keys else None for key, hook in hooks.items())
    return kind(dataset, workers, worker, threads, 3, [], 16, *lists, str(folder), None, *chosen, ids)


def hooked(*arguments):
    for worker in range(2):
        analyzer(*arguments, worker=worker).run_map()
    analyzer(*arguments).run_reduce()
