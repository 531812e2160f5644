import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support.analyses import ROWS, write_pair
from torch.utils.data import DataLoader

from speed_strategy.data import IndexedDataset
from speed_strategy.data.rows import narrowest, write_rows

# What DeepSpeed, its releases before 0.13.3 and Megatron mean by each code.
MEANINGS = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "u2 f8", 7: "u4 f8", 8: "u8 u2", 9: "u4", 10: "u8"}


def rows_of(dataset):
    return [row.tolist() for row in dataset]


@pytest.fixture
def tokens(tmp_path):
    return write_pair(tmp_path / "corpus.v1_text_document", ROWS, "u2", 8)


@pytest.mark.parametrize(("code", "dtype"), [(code, name) for code in MEANINGS for name in MEANINGS[code].split()])
def test_each_meaning_of_each_dtype_code_is_read(tmp_path, code, dtype):
    top = 0.5 if dtype == "f8" else np.iinfo(dtype).max
    rows = [[1, top, 3], [], [4]]
    dataset = IndexedDataset(write_pair(tmp_path / "rows", rows, dtype, code))
    assert dataset.flat.dtype == dtype
    assert rows_of(dataset) == rows


def test_megatron_float32_is_read_when_named(tmp_path):
    prefix = write_pair(tmp_path / "rows", [[0.5, 1.5]], "f4", 7)
    assert rows_of(pickle.loads(pickle.dumps(IndexedDataset(prefix, np.float32)))) == [[0.5, 1.5]]
    with pytest.raises(ValueError, match="may hold Megatron's float32 or DeepSpeed's uint32"):
        IndexedDataset(prefix)
    assert rows_of(IndexedDataset(prefix, np.uint32)) == [[0x3F000000, 0x3FC00000]]
    with pytest.raises(ValueError, match="code 7, which never means"):
        IndexedDataset(prefix, np.int16)


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_megatron_tokens_are_a_dataset(tokens, suffix):
    dataset = IndexedDataset(f"{tokens}{suffix}")
    assert rows_of(dataset) == ROWS
    assert dataset[np.int64(-1)].tolist() == ROWS[-1]
    assert dataset[0].dtype == torch.int64


def test_megatron_multimodal_index_is_read(tmp_path):
    assert rows_of(IndexedDataset(write_pair(tmp_path / "rows", ROWS, "i4", 4, tail=bytes(len(ROWS))))) == ROWS


def test_rows_are_mapped_and_never_written(tokens):
    dataset = IndexedDataset(tokens)
    dataset[0].zero_()
    assert dataset[0].tolist() == ROWS[0]
    with open(f"{tokens}.bin", "r+b") as file:
        file.write(b"\x07\x01")
    assert dataset[0][0] == 263


def test_a_loader_worker_gets_the_path_and_not_the_content(tokens):
    dataset = IndexedDataset(tokens)
    assert len(pickle.dumps(dataset)) < 1000
    assert rows_of(DataLoader(dataset, batch_size=None, num_workers=1)) == ROWS


class Shortened(IndexedDataset):
    def __init__(self, longest, path):
        super().__init__(path)
        self.longest = longest

    def __getitem__(self, index):
        return super().__getitem__(index)[: self.longest]


def test_a_subclass_keeps_its_own_attributes_in_a_pickle(tokens):
    assert rows_of(pickle.loads(pickle.dumps(Shortened(2, tokens)))) == [row[:2] for row in ROWS]


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_a_file_cut_at_any_byte_is_refused(tmp_path, suffix):
    # At a quarter of its size, this .bin is as long as code 8's other meaning would have it.
    prefix = write_pair(tmp_path / "rows", [[1, 2], [3], [4]], "u8", 8)
    path = Path(f"{prefix}{suffix}")
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"rows\..* truncated"):
            IndexedDataset(prefix)


@pytest.mark.parametrize(
    ("offset", "replacement", "message"),
    [
        (0, b"TNTIDX", "doesn't start with MMIDIDX"),
        (9, b"\x02", "format version 2"),
        (17, b"\x21", "unknown dtype code 33"),
        (18, b"\xff" * 8, "truncated"),
        (34 + 4 * len(ROWS) + 8, b"\x01", "offsets"),
    ],
)
def test_a_damaged_index_is_refused(tokens, offset, replacement, message):
    with open(f"{tokens}.idx", "r+b") as file:
        file.seek(offset)
        file.write(replacement)
    with pytest.raises(ValueError, match=message):
        IndexedDataset(tokens)


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_the_missing_half_of_a_pair_is_named(tokens, suffix):
    Path(f"{tokens}{suffix}").unlink()
    with pytest.raises(FileNotFoundError, match=rf"text_document\{suffix} doesn't exist.*\.bin and \.idx"):
        IndexedDataset(tokens)


def test_many_rows_are_written_and_read_back(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 4, 150_000)
    flat = np.arange(lengths.sum(), dtype=np.uint32)
    write_rows(tmp_path / "rows", flat, lengths)
    dataset = IndexedDataset(tmp_path / "rows")
    assert np.array_equal(dataset.lengths, lengths)
    assert np.array_equal(dataset.span(140_000, 150_000), flat[lengths[:140_000].sum() :])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([255], "u1"), ([256], "u2"), ([-128, 127], "i1"), ([-1, 128], "i2"), ([2**32], "u8"), ([-1, 2**31], "i8")],
)
def test_integers_take_the_narrowest_type(values, dtype):
    result = narrowest(np.array(values))
    assert (result.dtype, result.tolist()) == (dtype, values)
