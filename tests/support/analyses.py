"""The 200 samples that DeepSpeed 0.20.3 analysed, its files, and their values as worked out in plain Python."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

FIXTURES = Path(__file__).parents[1] / "data" / "fixtures"
DEEPSPEED = FIXTURES / "deepspeed"
EXPECTED = json.loads((DEEPSPEED / "expected.json").read_text())
ROWS = [json.loads(line)["input_ids"] for line in (DEEPSPEED / "dataset.jsonl").read_text().splitlines()]


def padded():
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ROWS], batch_first=True)


def length(batch):
    return (batch != 0).sum(1)


def write_pair(prefix, rows, dtype, code, tail=b""):
    """A .bin and .idx as Megatron lays them out, with each row a document."""
    lengths = np.array([len(row) for row in rows], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(rows), len(rows) + 1)
    documents = np.arange(len(rows) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + documents.tobytes() + tail)
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(row, dtype).tobytes() for row in rows))
    return prefix


def contents(folder):
    """The bytes of each result file under `folder`."""
    paths = (path for path in Path(folder).glob("*/*") if path.suffix in (".bin", ".idx"))
    return {path.name: path.read_bytes() for path in paths}


class OpensOnce(Dataset):
    """Like a dataset that opens its file at the first read, which no other process may then use."""

    opened_by = None

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return self.rows[index]
