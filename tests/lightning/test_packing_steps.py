"""`Packing` with steps that do more than its probe's small batch shows, and across checkpoints."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from support.cases import slow
from support.fitting import assert_close, make_trainer, speed, stage_3, world_size
from support.live_ranks import on_live_ranks
from support.packing import (
    LENGTHS,
    ROW,
    SAMPLES,
    Learner,
    OwnModel,
    assert_matches_padded,
    bare,
    fit_packed,
    llama,
    on_pairs,
    own_loss,
    pairs,
    shifts_inputs,
    with_labels,
)
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MeanMetric, MetricCollection

from speed_strategy.lightning import Packing


def fit_on(samples, task, collate, rows=2, steps=3):
    packing = Packing({"seqlen": [*map(len, samples)]}, row_length=ROW)
    make_trainer("auto", callbacks=[packing], max_steps=steps).fit(task, DataLoader(samples, rows, collate_fn=collate))
    return task


def assert_first_loss_is_right(samples, loss, collate):
    task = fit_on(samples, Learner(OwnModel(), loss), collate, rows=100, steps=1)
    assert_close(task.losses, [loss(OwnModel(), collate(samples)).item()])


def test_samples_of_no_token_or_one_give_no_target():
    assert_first_loss_is_right([*SAMPLES[:6], SAMPLES[6][:0], SAMPLES[7][:1]], on_pairs, pairs)


def test_weights_hide_each_first_token_though_the_longest_samples_start_with_none():
    def collate(samples):
        weights = [torch.ones(len(each)) for each in samples]
        return bare(samples), bare([each * (each.cumsum(0) > 14) if len(each) > 14 else each for each in weights])

    def loss(model, batch):
        ids, weights = batch
        return -(model(ids)[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0] * weights[:, 1:]).sum() / 100

    tokens = torch.cat(SAMPLES)
    assert_first_loss_is_right([*tokens[:48].split(16), *tokens[48:78].split(5)], loss, collate)


def test_a_teacher_outside_the_module_keeps_samples_apart_too():
    teacher = llama(num_hidden_layers=1).requires_grad_(False)

    def loss(model, batch):
        ours, theirs = (each(**batch).logits.log_softmax(2) for each in (model, teacher))
        divergences = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(2)
        return divergences[batch["attention_mask"] > 0].mean()

    assert_matches_padded(llama(), loss, with_labels)
    assert not teacher._forward_pre_hooks


def splits_rows(model, batch):
    return F.cross_entropy(torch.cat([model(part) for part in batch[0].split(3)]).mT, batch[1])


def trims_padding(model, batch):
    return own_loss(model, {name: value[:, : batch["attention_mask"].sum(1).max()] for name, value in batch.items()})


def chunks_loss(model, ids):
    chunks = zip(model(ids)[:, :-1].flatten(0, 1).split(40), ids[:, 1:].flatten().split(40), strict=True)
    return sum(F.cross_entropy(*chunk, ignore_index=0, reduction="sum") for chunk in chunks)


@pytest.mark.parametrize(
    ("make", "loss", "collate", "message"),
    [
        (lambda: OwnModel(positions=torch.zeros_like), splits_rows, pairs, "4 rows of 32 tokens.* 3 of 32"),
        (llama, trims_padding, with_labels, "4 rows of 32 tokens.* 4 of 27"),
        (OwnModel, chunks_loss, bare, "no call of that got all"),
    ],
)
def test_a_step_that_cuts_up_only_larger_batches_is_refused_before_its_update(make, loss, collate, message):
    task = Learner(make(), loss)
    before = copy.deepcopy(task.state_dict())
    with pytest.raises(ValueError, match=message):
        fit_on(torch.cat(SAMPLES)[:216].split(9), task, collate, rows=4)
    assert_close(task.state_dict(), before, 0)
    assert not hasattr(F.cross_entropy, "stands_for")
    assert not hasattr(F.scaled_dot_product_attention, "stands_for")


def test_the_probe_leaves_nested_records_and_plain_meters_as_they_were():
    class Recording(Learner):
        def training_step(self, batch):
            self.history["steps"].append(self.global_step)
            self.meter.count += 1
            self.meter.total += 2
            self.metrics.update(3.0)
            return super().training_step(batch)

    task = Recording(OwnModel(), shifts_inputs)
    task.history, task.meter = {"steps": []}, SimpleNamespace(count=0, total=torch.zeros(()))
    task.metrics = MetricCollection({"a": MeanMetric(), "b": MeanMetric(), "c": MaxMetric()})
    fit_packed(task, bare)
    assert (task.history, task.meter.count, task.meter.total) == ({"steps": [0, 1, 2]}, 3, 6)
    assert [*task.metrics.compute_groups.values()] == [["a", "b"], ["c"]]


UPDATES = {
    "in place": lambda params: [each.data.add_(1) for each in params],
    "all at once": lambda params: torch._foreach_add_(params, 1),
    "assigned": lambda params: [setattr(each, "data", each + 1) for each in params],
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("sharded", [False, True])
def test_the_probe_does_not_advance_a_moving_average(update, sharded):
    class Averaging(Learner):
        def training_step(self, batch):
            UPDATES[update]([*self.average.parameters()])
            return super().training_step(batch)

    def run(strategy):
        task = Averaging(OwnModel(), shifts_inputs)
        task.average = OwnModel().requires_grad_(False)
        fit_packed(task, bare, strategy)
        assert_close(
            [each.clone() for each in task.average.parameters()], [each + 3 for each in OwnModel().parameters()]
        )

    if sharded:
        on_live_ranks(2, lambda: run(stage_3()))
    else:
        run(speed())


def summed(model, ids):
    """A sum, so that it doesn't matter which rows share a batch."""
    return F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], ignore_index=0, reduction="sum") / 500


@pytest.mark.parametrize("strategy", [speed, slow(stage_3), slow(lambda: "ddp")])
def test_a_run_resumes_exactly_at_another_world_size(strategy, tmp_path):
    def fit(strategy, name, resume=None):
        task, packing = Learner(OwnModel(), summed), Packing(LENGTHS, row_length=ROW)
        saver = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        options = {"max_steps": 7, "accumulate_grad_batches": 2 // world_size(), "enable_checkpointing": True}
        trainer = make_trainer(strategy, callbacks=[packing, saver], **options)
        trainer.fit(task, DataLoader(SAMPLES, 2, collate_fn=bare), ckpt_path=resume and tmp_path / resume)
        return task.ids, {name: value.clone() for name, value in task.state_dict().items()}, packing.tokens

    ids, weights, tokens = fit("auto", "one")
    ranks = on_live_ranks(2, lambda: fit(strategy(), "two", "one/step=2.ckpt"))
    assert [own for own, _, _ in ranks] == [ids[4::2], ids[5::2]]
    assert_close(ranks[0][1:], (weights, tokens))
    # Around the end of the first epoch.
    for step in 3, 4, 5, 6:
        resumed = fit("auto", "again", f"two/step={step}.ckpt")
        assert resumed[0] == ids[2 * step :]
        assert_close(resumed[1:], (weights, tokens))
    assert_close(fit("auto", "again", "one/step=2.ckpt")[1], weights, 0)
