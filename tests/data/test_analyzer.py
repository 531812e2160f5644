import numpy as np
import pytest
import torch
from support.analyses import DEEPSPEED, EXPECTED, ROWS, contents, length, padded, write_pair
from torch.utils.data import ChainDataset, Subset, TensorDataset

from speed_strategy.data import (
    DataAnalyzer,
    IndexedDataset,
    SequenceLength,
    VocabularyRarity,
    open_metric,
    open_total,
)

PER_SAMPLE, ACCUMULATED = "single_value_per_sample", "accumulate_value_over_samples"
LENGTHS = EXPECTED["seqlen"]
SHUFFLED = np.random.default_rng(0).permutation(len(ROWS))


@pytest.fixture
def analyse(tmp_path):
    def run(dataset, function=length, **options):
        options = {"metric_names": ["m"], "metric_functions": [function], "batch_size": 16, **options}
        return DataAnalyzer(dataset, save_path=tmp_path, progress=False, **options).run_map_reduce()

    return run


def stored_ids(folder):
    return IndexedDataset(folder / "m" / "m_index_to_sample").flat.tolist()


def test_deepspeeds_arguments_give_deepspeeds_bytes(tmp_path):
    costs = torch.tensor(EXPECTED["token_cost"])

    def analyzer(worker_id):
        return DataAnalyzer(
            padded(),
            num_workers=2,
            worker_id=worker_id,
            num_threads_reduce=2,
            batch_size=16,
            metric_names=["seqlen", "vocab_rarity", "token_counts"],
            metric_functions=[
                length,
                lambda batch: costs[batch].sum(1),
                lambda batch: torch.bincount(batch[batch != 0], minlength=128),
            ],
            metric_types=[PER_SAMPLE, PER_SAMPLE, ACCUMULATED],
            metric_dtypes=[torch.int64] * 3,
            save_path=str(tmp_path),
        )

    analyzer(1).run_map()
    with pytest.raises(RuntimeError, match="no result for samples 0 to 15: a worker has died or is not done"):
        analyzer(0).run_reduce()
    assert contents(tmp_path) == {}
    analyzer(0).run_map()
    for _ in range(2):
        analyzer(0).run_reduce()
        assert contents(tmp_path) == contents(DEEPSPEED / "distributed_analyzer_1rank")
    assert not list(tmp_path.glob("*/*/*"))


@pytest.mark.parametrize("form", ["lists", "tensors", "tuples", "dicts", "masks", "megatron"])
def test_built_in_metrics_give_deepspeeds_bytes_from_any_form_of_sample(tmp_path, form):
    dataset = {
        "lists": ROWS,
        "tensors": [torch.tensor(row) for row in ROWS],
        "tuples": [(np.array(row, np.uint16), 1) for row in ROWS],
        "dicts": [{"input_ids": row, "source": "text"} for row in ROWS],
        "masks": [{"input_ids": row, "attention_mask": row != 0} for row in padded()],
        "megatron": IndexedDataset(write_pair(tmp_path / "tokens", ROWS, "u2", 8)),
    }[form]
    names = ["seqlen", "vocab_rarity", "token_counts"]
    DataAnalyzer(dataset, metric_names=names, save_path=tmp_path, batch_size=64).run_map_reduce()
    assert contents(tmp_path) == contents(DEEPSPEED / "distributed_analyzer_1rank")


@pytest.mark.parametrize("batch_size", [7, 1000])
@pytest.mark.parametrize(
    ("wrap", "function"),
    [
        (lambda ids: ids, length),
        (lambda ids: ids.numpy(), length),
        (lambda ids: Subset(ids, range(len(ids))), lambda batch: length(batch).tolist()),
        (lambda ids: TensorDataset(ids, ids[:, 0]), lambda batch: length(batch[0])[:, None]),
        (lambda ids: [(row, 0) for row in ids], lambda batch: length(batch[0]).numpy()),
        (lambda ids: [{"x": row, "y": 0} for row in ids], lambda batch: length(batch["x"])),
    ],
    ids=["tensor", "array", "subset", "tensor dataset", "tuples", "dicts"],
)
def test_ids_are_positions_whatever_holds_the_batch(analyse, tmp_path, wrap, function, batch_size):
    analyse(wrap(padded()), function, batch_size=batch_size)
    assert open_metric(tmp_path, "m").values.tolist() == LENGTHS
    assert stored_ids(tmp_path) == sorted(range(len(ROWS)), key=LENGTHS.__getitem__)


@pytest.mark.parametrize("built_in", [False, True])
@pytest.mark.parametrize("source", ["sample_indices", "index", "index column"])
def test_ids_come_from_the_batch_or_else_from_sample_indices(analyse, tmp_path, source, built_in):
    rows = padded()
    dataset = [{"input_ids": rows[number]} for number in SHUFFLED]
    if source != "sample_indices":
        for sample, number in zip(dataset, SHUFFLED, strict=True):
            sample["index"] = int(number) if source == "index" else np.array([number, 999])
    function = SequenceLength(pad_id=0) if built_in else lambda batch: length(batch["input_ids"])
    analyse(dataset, function, sample_indices=SHUFFLED if source == "sample_indices" else range(len(ROWS)))

    assert stored_ids(tmp_path) == sorted(SHUFFLED, key=LENGTHS.__getitem__)
    by_position = IndexedDataset(tmp_path / "m" / "m_sample_to_metric").flat
    assert by_position.tolist() == [LENGTHS[number] for number in SHUFFLED]
    metric = open_metric(tmp_path, "m")
    assert metric.values.tolist() == LENGTHS
    metric.check(rows)
    with pytest.raises(ValueError, match="the one that its sample ids index"):
        metric.check(dataset)


def test_ids_into_a_larger_dataset_are_stored_exactly(analyse, tmp_path):
    ids = 2**40 + np.arange(len(ROWS))
    analyse(padded(), sample_indices=ids)
    assert stored_ids(tmp_path) == ids[np.argsort(LENGTHS, kind="stable")].tolist()
    assert open_metric(tmp_path, "m").values.tolist() == LENGTHS


def test_collate_fn_makes_the_batches(analyse, tmp_path):
    analyse(
        ["a b", "c", "d e f"],
        lambda words: [len(row) for row in words],
        collate_fn=lambda texts: [*map(str.split, texts)],
    )
    assert open_metric(tmp_path, "m").values.tolist() == [2, 1, 3]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_values_and_sums_are_exact_in_any_dtype(analyse, tmp_path, dtype):
    values = (torch.randn(100, generator=torch.Generator().manual_seed(0)) * 20 + 40).to(dtype)
    functions = [lambda batch: batch.requires_grad_(dtype.is_floating_point)] * 2
    analyse(
        values,
        metric_names=["m", "sum"],
        metric_functions=functions,
        metric_types=[PER_SAMPLE, ACCUMULATED],
        batch_size=2,
    )
    assert open_metric(tmp_path, "m").values.tolist() == values.tolist()
    assert open_total(tmp_path, "sum").tolist() == pytest.approx(values.double().view(-1, 2).sum(0).tolist(), rel=1e-12)


def test_a_function_may_write_to_its_batch_and_reuse_its_result(analyse, tmp_path):
    dataset, result = torch.arange(256), torch.zeros(2, dtype=torch.long)
    analyse(dataset, lambda batch: result.copy_(batch.mul_(2)), batch_size=2)
    assert dataset.tolist() == list(range(256))
    assert open_metric(tmp_path, "m").values.tolist() == list(range(0, 512, 2))


def test_a_metric_may_change_its_type(analyse, tmp_path):
    analyse(padded())
    analyse(padded(), lambda batch: length(batch).sum(), metric_types=[ACCUMULATED])
    assert open_total(tmp_path, "m").tolist() == [sum(LENGTHS)]
    assert sorted(contents(tmp_path)) == ["m_metric_value.bin", "m_metric_value.idx"]


def test_the_progress_bar_counts_samples(tmp_path, capsys):
    DataAnalyzer(ROWS, metric_names=["seqlen"], save_path=tmp_path).run_map_reduce()
    assert "200/200" in capsys.readouterr().err


def test_the_same_arrays_and_built_in_metric_are_not_analysed_again(analyse, tmp_path):
    assert analyse(padded(), VocabularyRarity(pad_id=0)) == ["m"]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert analyse(padded(), VocabularyRarity(pad_id=0), batch_size=5) == []
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written
    assert analyse(padded(), VocabularyRarity(pad_id=0), reuse=False) == ["m"]
    assert analyse(padded(), VocabularyRarity(pad_id=1)) == ["m"]
    assert analyse(padded(), SequenceLength(pad_id=1)) == ["m"]


@pytest.mark.parametrize("reuse", [None, True])
def test_one_changed_token_is_analysed_again(analyse, tmp_path, reuse):
    dataset = torch.ones(5000, 2, dtype=torch.long)
    analyse(dataset, SequenceLength(pad_id=0), batch_size=1000)
    dataset[1234, 1] = 0
    assert analyse(dataset, SequenceLength(pad_id=0), batch_size=1000, reuse=reuse) == ["m"]
    assert open_metric(tmp_path, "m").values[1234] == 1


def test_the_users_code_runs_again_unless_reuse_is_asked_for(analyse, tmp_path):
    analyse(padded())
    assert analyse(padded(), reuse=True) == []
    assert analyse(padded(), lambda batch: -length(batch)) == ["m"]
    assert open_metric(tmp_path, "m").values.tolist() == [-value for value in LENGTHS]
    assert [analyse(ROWS, SequenceLength(), reuse=reuse) for reuse in (None, None, True)] == [["m"], ["m"], []]
    assert analyse(ROWS[::-1], SequenceLength(), reuse=True) == ["m"]


@pytest.mark.parametrize("name", ["analysis.json", "index_to_sample.idx", "index_to_sample_percentile_merged.bin"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:30])])
def test_a_damaged_result_is_made_anew(analyse, tmp_path, name, damage):
    analyse(padded(), SequenceLength(pad_id=0))
    whole = contents(tmp_path)
    damage(tmp_path / "m" / f"m_{name}")
    assert analyse(padded(), SequenceLength(pad_id=0)) == ["m"]
    assert contents(tmp_path) == whole


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: (x - 37) / (x - 37), PER_SAMPLE, "'m' is NaN for sample 37"),
        (lambda x: 1 / (x - 37), PER_SAMPLE, "'m' is infinite for sample 37"),
        (lambda x: ((x - 37) / (x - 37)).sum(), ACCUMULATED, "'m' is NaN for samples 32 to 47"),
        (lambda x: x.sum(), PER_SAMPLE, r"one value for each sample, but returned shape \[\] for samples 0 to 15"),
        (lambda x: x.view(2, -1), PER_SAMPLE, r"one value for each sample, but returned shape \[2, 8\]"),
        (lambda x: None, PER_SAMPLE, "must return numbers, but returned None"),
        (lambda x: {"value": x}, PER_SAMPLE, "must return numbers, but returned {'value'"),
        (lambda x: [[1], [1, 2]], PER_SAMPLE, r"must return numbers, but returned \[\[1\], \[1, 2\]\]"),
        (lambda x: np.full(len(x), 2**63, np.uint64), PER_SAMPLE, "beyond int64"),
        (lambda x: x, ACCUMULATED, "arrays of one size, but returned 16 elements and then 2"),
        (lambda x: 2**62, ACCUMULATED, "overflows int64"),
        (lambda x: -(2**62), ACCUMULATED, "overflows int64"),
        (lambda x: 1e308, ACCUMULATED, "overflows float64"),
    ],
)
def test_a_bad_result_is_an_error_and_the_earlier_analysis_stays(analyse, tmp_path, function, kind, message):
    analyse(torch.arange(50), lambda x: x)
    with pytest.raises(ValueError, match=message):
        analyse(torch.arange(50), function, metric_types=[kind])
    assert open_metric(tmp_path, "m").values.tolist() == list(range(50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": ChainDataset([])}, "__len__ and __getitem__"),
        ({"dataset": "corpus.bin"}, "was given a str"),
        ({"dataset": torch.utils.data.DataLoader(ROWS)}, "was given a DataLoader"),
        ({"dataset": [torch.tensor(row) for row in ROWS]}, "Samples 0 to 15 don't make a batch.*collate_fn"),
        ({"dataset": [{"index": 0.5}], "function": lambda batch: [1]}, r'batch\["index"\] must hold an integer'),
        ({"dataset": [{"index": 0}, {}], "function": lambda batch: [1], "batch_size": 1}, "Only some batches"),
        ({"metric_names": "seqlen"}, "must be a list"),
        ({"metric_names": ["../m"]}, "also its folder's"),
        ({"metric_names": ["m", "M"], "metric_functions": [length] * 2}, "share a folder"),
        ({"metric_names": ["seq_len"], "metric_functions": []}, "Did you mean 'seqlen'"),
        ({"metric_functions": [length] * 2}, "an entry for each"),
        ({"function": SequenceLength}, "must take a batch"),
        ({"metric_types": ["per_sample"]}, "Unknown metric type"),
        ({"function": SequenceLength(), "metric_types": [ACCUMULATED]}, "whose type is"),
        ({"function": lambda batch: length(batch) / 2, "metric_dtypes": [np.int64]}, "says it is an integer"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1"),
        ({"num_threads": 1.5}, "num_threads must be"),
        ({"worker_id": 1}, "worker_id must be a whole number from 0 to 0"),
        ({"specific_threads": [1]}, "specific_threads"),
        ({"num_workers": 2}, "needs a process group"),
        ({"sample_indices": [0, 1]}, "an integer id for each of 200 samples"),
        ({"sample_indices": range(-1, 199)}, "holds -1"),
    ],
)
def test_a_bad_argument_is_named(analyse, tmp_path, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        analyse(**{"dataset": padded(), **options})
    assert contents(tmp_path) == {}


def test_a_dict_of_columns_is_not_taken_for_a_dataset():
    with pytest.raises(TypeError, match="a dict with keys such as 'input_ids'"):
        DataAnalyzer({"input_ids": ROWS}, metric_names=["seqlen"])
