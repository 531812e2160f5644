"""`Packing` under Composer, which cuts the rows into micro-batches itself."""

import copy

import composer
import pytest
import torch
from composer.core import DataSpec
from composer.utils import dist
from support.composing import Watch, fit, make_trainer, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.packing import LENGTHS, ROW, SAMPLES, OwnModel, bare, llama, logits, trained_padded
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from speed_strategy.composer import Packing


def summed(scores, ids):
    return torch.nn.functional.cross_entropy(scores[:, :-1].mT, ids[:, 1:], ignore_index=0, reduction="sum") / 100


class Task(composer.ComposerModel):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return logits(self.model, batch)

    def loss(self, outputs, batch):
        # Composer weights a micro-batch by its share of the four rows.
        return summed(outputs, batch) * 4 / self.rows_in_micro_batch


def assert_matches_padded(model, algorithms, rows):
    plain, task, packing = copy.deepcopy(model), Task(model), Packing(LENGTHS, row_length=ROW)
    task.rows_in_micro_batch, watch = rows, Watch("batch_start", lambda _: packing.feed.ids.tolist())
    loader = DataLoader(SAMPLES, 4, sampler=dist.get_sampler(SAMPLES), collate_fn=bare)
    trainer = fit(
        task,
        [packing, *algorithms],
        optimizer=lambda task: torch.optim.SGD(task.parameters(), lr=0.5),
        train_dataloader=DataSpec(loader, get_num_tokens_in_batch=lambda ids: int((ids > 0).sum())),
        device_train_microbatch_size=rows,
        schedulers=[],
        max_duration="2ba",
        callbacks=watch,
    )
    ids = dist.all_gather_object(watch.seen)
    trained_padded(plain, lambda model, batch: summed(logits(model, batch), batch), bare, ids)
    assert_close(model.state_dict(), plain.state_dict())
    samples, now = [SAMPLES[number] for own in ids for step in own for number in step], trainer.state.timestamp
    assert (now.sample, now.token, packing.tokens) == (len(samples), *[sum(map(len, samples))] * 2)
    assert torch.nn.functional.cross_entropy is cross_entropy


@pytest.mark.parametrize(("make", "rows"), [(llama, 4), (OwnModel, 2)])
def test_micro_batches_match_padded_batches_and_count_real_tokens(make, rows):
    assert_matches_padded(make(), [], rows)


@pytest.mark.parametrize("config", ["stage 3", pytest.param(None, marks=pytest.mark.slow)])
def test_two_ranks_match_padded_batches(config):
    on_live_ranks(2, lambda: assert_matches_padded(llama(), [speed(config)] if config else [], 2))


def make(task, rows=2, algorithms=(), **options):
    task.rows_in_micro_batch, packing = rows, Packing(LENGTHS, row_length=ROW)
    watch = Watch("batch_start", lambda _: packing.feed.ids.tolist())
    loader = DataLoader(SAMPLES, 4 // dist.get_world_size(), sampler=dist.get_sampler(SAMPLES), collate_fn=bare)
    loader = DataSpec(loader, get_num_tokens_in_batch=lambda ids: int((ids > 0).sum()))
    options |= {"train_dataloader": loader, "device_train_microbatch_size": rows, "schedulers": [], "callbacks": watch}
    sgd = torch.optim.SGD(task.parameters(), lr=0.1, momentum=0.9)
    return make_trainer(task, [packing, *algorithms], lambda _: sgd, **options), watch.seen


def test_a_training_metric_that_runs_the_model_again_keeps_samples_apart():
    class Measured(Task):
        def get_metrics(self, is_train=False):
            return {"sum": SumMetric()}

        def eval_forward(self, batch, outputs=None):
            return self(batch)

        def update_metric(self, batch, outputs, metric):
            metric.update(outputs[batch > 0].square().sum())

    trainer, seen = make(Measured(OwnModel()), max_duration="1ba")
    trainer.fit()
    expected = sum(OwnModel()(SAMPLES[number][None]).square().sum() for number in seen[0])
    assert_close(trainer.state.train_metrics["sum"].compute(), expected)


def test_an_interrupted_fit_leaves_nothing_packed():
    class Interrupted(Task):
        def loss(self, outputs, batch):
            if outputs.requires_grad:
                raise KeyboardInterrupt
            return super().loss(outputs, batch)

    task, ids = Interrupted(OwnModel()), torch.cat(SAMPLES)[: 2 * ROW].view(2, ROW)
    expected, (trainer, _) = task(ids), make(task)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert_close(task(ids), expected)
    assert torch.nn.functional.cross_entropy is cross_entropy


def test_a_run_resumes_exactly_at_another_world_size(tmp_path):
    class ByToken(Task):
        def loss(self, outputs, batch):
            return summed(outputs, batch) * 100 / (batch > 0).sum()

    def run(name, resume=None):
        saving = {"save_folder": str(tmp_path / name), "save_filename": "{batch}.pt", "save_latest_filename": None}
        saving |= {"save_interval": "1ba", "save_overwrite": True, "load_path": resume and str(tmp_path / resume)}
        task = ByToken(OwnModel())
        trainer, seen = make(task, 1, [speed()], max_duration="7ba", accumulate_train_batch_on_tokens=True, **saving)
        trainer.fit()
        ranks = dist.all_gather_object(seen)
        ids = [sorted(number for own in step for number in own) for step in zip(*ranks, strict=True)]
        return (
            ids,
            {name: value.clone() for name, value in task.state_dict().items()},
            int(trainer.state.timestamp.sample),
        )

    ids, *rest = run("one")
    runs = {2: on_live_ranks(2, lambda: run("two", "one/2.pt"))[0]}
    # Around the end of the first epoch.
    runs |= {step: run("again", f"two/{step}.pt") for step in (3, 4, 5)}
    for step, (own, *others) in runs.items():
        assert own == ids[step:]
        assert_close(others, rest)
