"""Chunks, and the reader and writer of torch's files, against torch."""

import argparse
import collections
import enum
import math
import os
import pickle
import random

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from support.saving import assert_identical
from torch.testing._internal.two_tensor import TwoTensor

from speed_strategy import CheckpointError
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.restricted_unpickler import Opaque, load_pickle, load_torch_file, unwrapped
from speed_strategy.checkpoint.sharded.writing import boxes
from speed_strategy.checkpoint.torch_file import write_torch_file
from speed_strategy.zero.state_dict import lazy_tensor


def test_boxes_make_up_any_run_in_any_layout():
    rng = random.Random(0)
    for _ in range(500):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
        order = rng.sample(range(len(shape)), len(shape))
        tensor = torch.arange(math.prod(shape)).view(shape).permute(order)
        start, stop = sorted(rng.randint(0, tensor.numel()) for _ in range(2))
        limit, found = rng.choice([1, 7, 1000]), []
        cut = list(boxes(tensor.shape, tensor.stride(), start, stop, limit))
        for box in cut:
            part = tensor[tuple(slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))]
            assert part.shape == box.sizes and part.numel() <= limit
            assert sorted(part.flatten().tolist()) == [*range(box.start, box.stop)]
            found += range(box.start, box.stop)
        assert found == [*range(start, stop)]
        assert limit < 1000 or len(cut) <= max(2 * len(shape) - 1, 1)


def tensors():
    base = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    kinds = torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool, torch.complex64
    return {
        "plain": base, "transposed": base.T, "row": base[2], "strided": base[1::2, ::2], "scalar": base[3, 3],
        "expanded": base[0].expand(3, 5), "empty": base[:0],
        "channels last": base.view(1, 3, 2, 5).to(memory_format=torch.channels_last),
        **{str(dtype): base.to(dtype) for dtype in kinds},
    }  # fmt: skip


def copied(tmp_path, tree):
    torch.save(tree, tmp_path / "in.pt")
    with Location.of(tmp_path / "out.pt").create() as sink:
        write_torch_file(load_torch_file(Location.of(tmp_path / "in.pt")), sink)
    return tmp_path / "out.pt"


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_of_any_layout_and_dtype_pass_through(tmp_path, monkeypatch, mmap):
    monkeypatch.setattr(lazy_tensor, "BLOCK", 7)
    given = tensors()
    loaded = torch.load(copied(tmp_path, given | {"tied": given["plain"].detach()}), weights_only=True, mmap=mmap)
    assert loaded.pop("tied") is loaded["plain"]
    assert_identical(loaded, given)
    assert loaded["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Shade(enum.Enum):
        DARK = 1

    class Options(argparse.Namespace):
        pass


def test_objects_pass_through_without_being_built(tmp_path):
    given = {
        "namespace": argparse.Namespace(lr=0.1),
        "attributes": AttributeDict(a=[1, 2]),
        "class": torch.optim.AdamW,
        "function": math.sqrt,
        "enum": Colour.RED,
        "nested": [Outer.Shade.DARK, Outer.Options(a=1), Outer.Options],
        "queue": collections.deque([1, 2], 5),
        "counter": collections.Counter(a=2),
        "default": collections.defaultdict(list, a=[1]),
        "plain": [{1}, b"\xff", 1j, torch.Size([2]), torch.float16, torch.device("cpu"), 2**70, "é"],
    }
    module, array, sparse = torch.nn.Linear(2, 3), np.arange(3.0), torch.eye(3).to_sparse()
    loaded = torch.load(copied(tmp_path, (given, module, array, sparse)), weights_only=False)
    assert loaded[0] == given and {key: type(value) for key, value in loaded[0].items()} == {
        key: type(value) for key, value in given.items()
    }
    assert type(loaded[1].weight) is torch.nn.Parameter
    assert_identical([loaded[1].state_dict(), *loaded[2:]], [module.state_dict(), array, sparse])


def test_unusual_tensors_pass_through(tmp_path):
    values = torch.tensor([1.0, 2.0])
    labelled = values.clone()
    labelled.label = "mine"
    quantised = torch.quantize_per_tensor(values, 0.5, 0, torch.qint8)
    given = [(values * 1j).conj(), quantised, labelled, TwoTensor(values, values * 2)]
    loaded = torch.load(copied(tmp_path, given), weights_only=False)
    assert_identical([*loaded[:3], loaded[3].a, loaded[3].b], [*given[:3], values, values * 2])
    assert loaded[2].label == "mine"
    assert torch.equal(unwrapped(load_torch_file(Location.of(tmp_path / "in.pt"))[2]), values)


def test_nothing_that_a_file_names_is_called(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "plain").write_bytes(pickle.dumps(Makes()))
    assert isinstance(load_pickle(Location.of(tmp_path / "plain")), Opaque)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(copied(tmp_path, Makes()), weights_only=True)
    assert not (tmp_path / "made").exists()


def test_a_file_cut_anywhere_is_named(tmp_path):
    torch.save(tensors(), path := tmp_path / "cut.pt")
    whole = path.read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 50):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=r"cut\.pt is damaged"):
            load_torch_file(Location.of(path))
