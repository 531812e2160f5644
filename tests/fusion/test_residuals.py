"""Residual connections in a forward that can't be traced."""

import importlib
import inspect
import traceback

import pytest
import torch
from support.families import assert_close, build, gradients, nodes_under, padded_batch, twins
from torch import nn

from speed_strategy import fuse


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.mix = nn.LayerNorm(12), nn.RMSNorm(12, 1e-5), nn.Linear(12, 12)
        self.__gain = 2.0

    def forward(self, hidden, scale=1.0, *, fail=False):
        residual = hidden
        hidden = self.first(hidden)
        hidden = self.mix(hidden) * scale * self.__gain
        hidden = residual + hidden
        residual = hidden
        hidden = self.second(hidden)
        if fail:
            raise KeyError("as asked")
        return residual + self.mix(hidden)


class InPlace(Block):
    def forward(self, hidden, scale=1.0):
        hidden = hidden * scale
        residual = hidden
        hidden = self.first(hidden)
        residual += self.mix(hidden)
        return residual


def results(model, create_graph=False):
    leaf = torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(0)).requires_grad_()
    hidden, seen = leaf * 2, []
    hidden.register_hook(seen.append)
    output = model(hidden, 0.5)
    (grad,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=create_graph, retain_graph=True)
    (output.mean() + grad.square().mean()).backward()
    return output, grad, leaf.grad, seen, gradients(model)


@pytest.mark.parametrize("create_graph", [False, True])
def test_results_and_hooks_on_the_input_are_kept(create_graph):
    fused, plain, report = twins(Block())
    assert report.fused[""] == "residual"
    assert_close(results(fused, create_graph), results(plain, create_graph))


def test_autograd_has_no_residual_gradient_left_to_add():
    fused, _, _ = twins(build("llama"))
    hidden = fused.model(padded_batch()["input_ids"]).last_hidden_state
    nodes = nodes_under(hidden)
    edges = [edge for node in nodes for edge in node.next_functions if edge[0] is not None]
    shared = {edge for edge in edges if edges.count(edge) > 1}
    # What is left is each norm's result, which the projections share.
    assert len(shared) == 2 * len(fused.model.layers) and all(index == 0 for _, index in shared)
    assert {node.name() for node, _ in shared} == {"_NormBackward"}


@pytest.mark.parametrize("extra", [None, 3.0])
def test_sum_before_an_optional_part_joins_the_norm_when_that_is_left_out(extra):
    class Optional(Block):
        def forward(self, hidden, scale):
            mixed = self.mix(hidden)
            hidden = hidden + mixed
            if extra is not None:
                hidden = hidden * extra
            residual = hidden
            hidden = self.second(hidden)
            return residual + self.mix(hidden) * scale

    fused, plain, _ = twins(Optional())
    assert_close(results(fused), results(plain))
    sums = [node for node in nodes_under(fused(torch.ones(2, 12), 1.0)) if node.name() == "AddBackward0"]
    assert len(sums) == (1 if extra is None else 2)


def test_hooked_or_replaced_norm_is_called():
    fused, plain, _ = twins(Block())
    for model in (fused, plain):
        model.first.register_forward_hook(lambda _, __, output: output * 3)
        model.second = nn.Tanh()
    assert_close(results(fused), results(plain))


def test_residual_that_is_changed_in_place_is_left():
    assert "" not in fuse(InPlace()).fused


def test_traceback_names_the_users_line():
    fused, _, _ = twins(Block())
    with pytest.raises(KeyError) as raised:
        fused(torch.ones(2, 12), fail=True)
    assert traceback.extract_tb(raised.tb)[-1].line == 'raise KeyError("as asked")'


def test_source_that_was_edited_after_its_import_is_not_used(tmp_path, monkeypatch):
    source = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)

    def forward(self, hidden, scale=1.0):
        residual = hidden
        hidden = self.norm(hidden)
        return residual + hidden * 2
"""
    monkeypatch.syspath_prepend(tmp_path)
    for name, edited in ("kept_block", source), ("edited_block", source.replace("* 2", "* 30")):
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
        importlib.invalidate_caches()
        block = importlib.import_module(name).Block()
        (tmp_path / f"{name}.py").write_text(edited, encoding="utf-8")
        assert ("" in fuse(block).fused) == (edited == source)


def test_block_from_a_notebook_cell_that_awaits_is_left(tmp_path):
    path, namespace = tmp_path / "cell.py", {"nn": nn, "__name__": __name__}
    source = inspect.getsource(Block)
    path.write_text(f"{source}\nawait download()\n", encoding="utf-8")
    exec(compile(source, str(path), "exec"), namespace)
    assert "" not in fuse(namespace["Block"]()).fused
