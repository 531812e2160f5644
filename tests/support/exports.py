"""Checks an exported folder against what transformers' `save_pretrained` writes."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file


def tensors_in(folder):
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}


def config_in(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text(encoding="utf-8"))


def class_of(folder):
    return getattr(transformers, config_in(folder)["architectures"][0])


def assert_like_base(export, base):
    """The class, dtype and tensors' names, shapes and dtypes are those of `base`, which `save_pretrained` wrote."""
    for key in ("architectures", "model_type", "dtype"):
        assert config_in(export)[key] == config_in(base)[key], key
    ours, theirs = ({key: (t.shape, t.dtype) for key, t in tensors_in(folder).items()} for folder in (export, base))
    assert ours == theirs, sorted(set(ours.items()) ^ set(theirs.items()), key=str)[:6]


def assert_has_weights(export, weights):
    """Its tensors are those that `save_pretrained` makes of `weights`, and `from_pretrained` misses none."""
    model, report = class_of(export).from_pretrained(export, output_loading_info=True)
    assert not any(report.values()), report
    model.load_state_dict(weights)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        torch.testing.assert_close(tensors_in(export), tensors_in(folder), rtol=0, atol=0)
