from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.fitting import assert_close
from torch.utils.data import DataLoader

from speed_strategy import ops
from speed_strategy.data import weighted_mean
from speed_strategy.data.order import shuffle_keys
from speed_strategy.data.pruning import table as tables
from speed_strategy.data.pruning.collation import require_order_kept
from speed_strategy.data.pruning.options import LossPruningOptions
from speed_strategy.data.pruning.rule import prune
from speed_strategy.data.pruning.table import LossTable
from speed_strategy.data.pruning.weighting import Tally, WeightedBatch

WEIGHTS = np.array([0.5, 2.0, 1.0, 0.25], np.float32)


def draw(losses, keep=0.7, sizes=None, seed=0):
    sizes = np.ones(len(losses)) if sizes is None else sizes
    return prune(losses, sizes, keep, shuffle_keys(np.arange(len(losses)), seed))


def batch_in(table, step=1, segments=None):
    tally = Tally(table, step, np.arange(4), WEIGHTS)
    return WeightedBatch(tally, segments, is_cut=False, compares=True)


@pytest.mark.parametrize("keep", [0.3, 0.7])
@pytest.mark.parametrize("has_tokens", [False, True])
def test_the_expected_gradient_is_that_of_the_mean_over_all_samples(keep, has_tokens):
    random = np.random.default_rng(0)
    losses = random.exponential(size=30)
    # Both go with the loss, so that leaving out the weights would show.
    sizes = np.ceil(20 * losses) if has_tokens else np.ones(30)
    gradients = sizes * (losses - 2)
    draws = [draw(losses, keep, sizes, seed) for seed in range(4000)]
    assert {len(kept) for kept, _ in draws} == {round(30 * keep)}
    count, full = np.mean([sizes[kept].sum() for kept, _ in draws]), gradients.sum() / sizes.sum()
    weighted = np.array([weights @ gradients[kept] for kept, weights in draws]) / count
    unweighted = np.array([gradients[kept].sum() for kept, _ in draws]) / count
    error = 4 * weighted.std() / len(draws) ** 0.5
    assert abs(weighted.mean() - full) < error < abs(unweighted.mean() - full) / 5


def test_samples_without_a_finite_loss_are_always_kept():
    losses = np.array([np.nan, np.inf, -np.inf, *range(20)])
    for seed in range(50):
        kept, weights = draw(losses, seed=seed)
        assert len(kept) == 17 and kept[:3].tolist() == [0, 1, 2] and weights.mean() == pytest.approx(1)


@pytest.mark.parametrize("losses", [[], [np.nan] * 5, [1.0], [0.0] * 2, [0.0] * 9, [0.0] + [9.0] * 8])
@pytest.mark.parametrize("keep", [0.01, 0.7, 1.0])
def test_weights_average_one_for_any_losses(losses, keep):
    kept, weights = draw(np.array(losses), keep)
    assert bool(len(kept)) == bool(losses) and weights.sum() == pytest.approx(len(kept))


def test_a_sample_has_the_mean_loss_of_its_last_step(monkeypatch):
    monkeypatch.setattr(tables, "_JOINED", 2)
    table = LossTable(5)
    for step, losses in (1, [9, 9, 9, 9]), (2, [1, 2, torch.nan, 0]), (2, [3, 2, 1, 0]):
        with batch_in(table, step).in_hand():
            weighted_mean(torch.tensor(losses).float().requires_grad_(), torch.tensor([1, 1, 1, step == 1]))
    table.merge(1)
    np.testing.assert_array_equal(table.losses, [2, 2, np.nan, 9, 0])
    np.testing.assert_array_equal(table.sizes, [2, 2, 2, 1, 0])


@pytest.mark.parametrize("width", [5, 4])
def test_packed_tokens_count_towards_their_own_samples(width):
    segments, table = torch.tensor([[0, 0, 0, 1, 1], [2, 2, 3, 3, -1]]), LossTable(4)
    mask = torch.tensor([[1, 1, 0, 1, 0], [1, 0, 1, 0, 0]])[:, :width]
    losses = torch.tensor([[1, 3, torch.nan, 4, 7], [5, 7, 6, 7, 7]], requires_grad=True)
    with batch_in(table, segments=segments).in_hand():
        assert weighted_mean(losses[:, :width], mask).item() == pytest.approx((0.5 * 4 + 2 * 4 + 5 + 0.25 * 6) / 5)
    table.merge(1)
    assert table.losses.tolist() == [2, 4, 5, 6] and table.sizes.tolist() == [2, 1, 1, 1]


CLASSES, BITS = torch.tensor([2, 0, 1, 2]), torch.tensor([[0.0, 1, 1], [1, 0, 0], [1, 1, 0], [0, 0, 1]])
STANDARD = {
    "cross_entropy": (F.cross_entropy, CLASSES),
    "class weights": (partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 3]), ignore_index=1), CLASSES),
    "pixels": (lambda x, y, **options: F.cross_entropy(x[..., None] * BITS[0], y, **options), BITS.long() * 101 - 100),
    "with logits": (partial(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor([1.0, 2, 3])), BITS),
    "binary": (lambda x, y, **options: F.binary_cross_entropy(x.sigmoid(), y.float(), **options), BITS.long()),
    "mse": (F.mse_loss, BITS),
    "smooth_l1": (partial(F.smooth_l1_loss, beta=0.3), BITS),
    "huber": (partial(F.huber_loss, delta=0.3), BITS),
    "fused": (partial(ops.cross_entropy, label_smoothing=0.1), CLASSES),
    "fused head": (lambda x, y, **options: ops.linear_cross_entropy(x, BITS, y, **options), CLASSES),
}


@pytest.mark.parametrize("name", STANDARD)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_standard_loss_gets_each_samples_gradient_weighted(name, reduction):
    (function, target), x = STANDARD[name], torch.linspace(-1, 2, 12).view(4, 3).requires_grad_()
    (plain,) = torch.autograd.grad(function(x, target, reduction=reduction), x)
    loss = batch_in(LossTable(4)).weigh(function(x, target, reduction=reduction), {"y": target})
    assert_close(torch.autograd.grad(loss, x)[0], plain * torch.from_numpy(WEIGHTS)[:, None])


def test_a_loss_on_each_rows_next_tokens_gets_the_rows_weight():
    tokens, x = CLASSES[:, None] * torch.arange(1, 4) % 3, torch.linspace(-1, 2, 24).view(4, 2, 3).requires_grad_()
    (plain,) = torch.autograd.grad(F.cross_entropy(x.flatten(0, 1), tokens[:, 1:].flatten()), x)
    loss = batch_in(LossTable(4)).weigh(F.cross_entropy(x.flatten(0, 1), tokens[:, 1:].flatten()), tokens)
    assert_close(torch.autograd.grad(loss, x)[0], plain * torch.from_numpy(WEIGHTS)[:, None, None])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x, CLASSES) + x.square().mean(),
        lambda x: F.cross_entropy(x, CLASSES, label_smoothing=0.1),
        lambda x: F.cross_entropy(x.flip(0), CLASSES.flip(0)),
    ],
)
def test_a_loss_that_cant_be_told_apart_by_sample_is_refused(loss):
    batch = batch_in(LossTable(4))
    batch.weigh(loss(BITS.clone().requires_grad_()), [CLASSES]).backward()
    with pytest.raises(RuntimeError, match=r"got no loss for each sample.*weighted_mean"):
        batch.end_micro_batch()


@pytest.mark.parametrize("shape", [(), (3,), (8,)])
def test_losses_of_another_shape_are_refused(shape):
    with batch_in(LossTable(4)).in_hand(), pytest.raises(ValueError, match="has 4 samples but got losses of shape"):
        weighted_mean(torch.ones(shape, requires_grad=True))


def test_without_pruning_it_is_the_plain_mean():
    assert weighted_mean(torch.tensor([1.0, 2.0, torch.nan], requires_grad=True), torch.tensor([1, 1, 0])) == 1.5


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": 70}, {"anneal": "end"}, {"until_step": 0.9}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        LossPruningOptions(**options)


def test_a_collate_fn_that_shuffles_is_refused_and_one_that_only_draws_is_not():
    samples = list(torch.arange(200.0).view(100, 2))

    def shuffling(rows):
        return torch.stack(rows)[torch.randperm(len(rows))]

    torch.manual_seed(0)
    require_order_kept(DataLoader(samples, collate_fn=lambda rows: torch.stack(rows) + torch.rand(())))
    with pytest.raises(ValueError, match="sorts them or shuffles them"):
        require_order_kept(DataLoader(samples, collate_fn=shuffling))
