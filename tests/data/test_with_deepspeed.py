"""Both directions against a real DeepSpeed, where one is installed. Elsewhere its stored outputs stand in for it."""

import numpy as np
import pytest
import torch
from support.hooks import HOOKS, hooked

from speed_strategy.data import DataAnalyzer, IndexedDataset, open_metric, open_total

pytest.importorskip("deepspeed")

from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer, data_sampler
from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset
from deepspeed.runtime.data_pipeline.data_sampling.utils import create_mmap_dataset_builder

VALUES = torch.randint(0, 300, (1000,), generator=torch.Generator().manual_seed(0))


def arguments(folder, function):
    return {
        "batch_size": 20,
        "metric_names": ["m", "sum"],
        "metric_functions": [function, lambda batch: torch.bincount(function(batch) % 7, minlength=7)],
        "metric_types": ["single_value_per_sample", "accumulate_value_over_samples"],
        "metric_dtypes": [torch.int64] * 2,
        "save_path": str(folder),
    }


def rows_of(reader, prefix):
    rows = reader(str(prefix))
    return [rows[number].tolist() for number in range(len(rows))]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, -100), (1000, 0), (2**40, -(2**45))])
def test_each_reads_the_others_files_and_finds_the_same_rows(tmp_path, scale, shift, shuffled):
    ids = np.random.default_rng(0).permutation(len(VALUES)).tolist() if shuffled else None
    for name, kind in {"ours": DataAnalyzer, "theirs": data_analyzer.DataAnalyzer}.items():
        analyzer = kind(VALUES, **arguments(tmp_path / name, lambda batch: batch * scale + shift), sample_indices=ids)
        analyzer.run_map()
        analyzer.run_reduce()

    files = [path.relative_to(tmp_path / "ours").with_suffix("") for path in tmp_path.glob("ours/*/*.idx")]
    assert len(files) == 5
    for file in files:
        ours, theirs = tmp_path / "ours" / file, tmp_path / "theirs" / file
        assert rows_of(MMapIndexedDataset, ours) == rows_of(IndexedDataset, theirs)
        assert ours.with_suffix(".bin").read_bytes() == theirs.with_suffix(".bin").read_bytes()
    values = VALUES * scale + shift
    assert open_metric(tmp_path / "theirs", "m").values[ids or slice(None)].tolist() == values.tolist()
    assert open_total(tmp_path / "theirs", "sum").tolist() == torch.bincount(values % 7, minlength=7).tolist()


@pytest.mark.parametrize("keys", [*([key] for key in HOOKS), list(HOOKS)[:3], list(HOOKS)], ids="+".join)
def test_a_script_with_hooks_leaves_the_same_files(tmp_path, keys):
    ids = np.random.default_rng(0).permutation(len(VALUES)).tolist()
    files = []
    for name, kind in {"ours": DataAnalyzer, "theirs": data_analyzer.DataAnalyzer}.items():
        hooked(kind, VALUES, tmp_path / name, keys, ids, create_mmap_dataset_builder)
        paths = (path for path in (tmp_path / name).rglob("*.*") if path.suffix in (".bin", ".csv", ".txt"))
        # DeepSpeed's own reduce leaves its threads' pieces behind.
        files.append({p.relative_to(tmp_path / name): p.read_bytes() for p in paths if "_thread" not in p.name})
    assert len(files[0]) > 12
    assert files[0] == files[1]
    for file in (file.with_suffix("") for file in files[0] if file.suffix == ".bin"):
        ours, theirs = tmp_path / "ours" / file, tmp_path / "theirs" / file
        assert rows_of(MMapIndexedDataset, ours) == rows_of(MMapIndexedDataset, theirs)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_deepspeed_refuses_a_float_metric(tmp_path):
    DataAnalyzer(VALUES / 2, metric_names=["m"], metric_functions=[abs], save_path=tmp_path).run_map_reduce()
    with pytest.raises(KeyError, match="64"):
        MMapIndexedDataset(str(tmp_path / "m" / "m_sample_to_metric"))


def test_deepspeeds_sampler_follows_our_analysis(tmp_path, monkeypatch):
    DataAnalyzer(VALUES, **arguments(tmp_path, abs)).run_map_reduce()
    metric = {
        "index_to_sample_path": str(tmp_path / "m" / "m_index_to_sample"),
        "index_to_metric_path": str(tmp_path / "m" / "m_index_to_metric"),
        "difficulty_type": "value",
        "clustering_type": "schedule_based",
        "min_difficulty": 30,
        "max_difficulty": 300,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [30, 300], "max_step": [5]},
    }
    curriculum = {"enabled": True, "data_cluster_path": str(tmp_path / "clusters"), "curriculum_metrics": {"m": metric}}
    config = {"seed": 0, "data_sampling": {"num_epochs": 1, "curriculum_learning": curriculum}}

    # With one rank these do nothing, and starting DeepSpeed's own group compiles an op for minutes.
    for collective in ("barrier", "broadcast"):
        monkeypatch.setattr(data_sampler.dist, collective, lambda *_, **__: None)
    group = torch.distributed.ProcessGroup(0, 1)
    sampler = iter(data_sampler.DeepSpeedDataSampler(config, len(VALUES), 16, 0, 1, group, 1, 0))
    drawn = VALUES[torch.tensor([next(sampler) for _ in range(10)])]
    assert drawn[:5].max() <= 30 < drawn[5:].max()
