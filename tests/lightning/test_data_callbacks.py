import warnings
from itertools import accumulate

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    Checkpoint,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from support import curricula
from support.cases import each_once, slow
from support.curricula import DOCUMENTS, LENGTHS, MAX_TOKENS, METRICS, SAMPLES, by_step, ids_of, real_tokens, tokens_of
from support.feeding import Stream, short_windows
from support.fitting import assert_close, make_trainer, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from support.ranks import outcomes_on_ranks, rank
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, random_split

import speed_strategy.lightning as adapter
from speed_strategy.data.analysis import write_metric
from speed_strategy.data.fingerprint import Fingerprint
from speed_strategy.data.schedule import Schedule
from speed_strategy.lightning import Curriculum, Select, TokenBudget

DIFFICULTY, LENGTH = Schedule.of(curricula.DIFFICULTY), Schedule.of(curricula.LENGTH)
one_thread = curricula.one_thread
ALL = "curriculum+budget+truncate"
SCALED = {"lr_scaling": "linear", "base_batch_size": 8}


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = curricula.Guesser()
        self.lr = 0.05
        self.seen, self.places, self.logs = [], [], {}

    def training_step(self, batch, index):
        self.seen.append((self.global_step + 1, batch))
        self.places.append((self.current_epoch, index))
        return self.model(batch)

    def validation_step(self, batch):
        self.validated = batch
        self.log("loss", self.model(batch), batch_size=1)

    def on_train_batch_end(self, *_):
        self.logs[self.global_step] = {name: value.item() for name, value in self.trainer.callback_metrics.items()}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def loader(batch_size=4, collate_fn=curricula.as_dict, dataset=DOCUMENTS, **options):
    return DataLoader(dataset, batch_size, collate_fn=collate_fn, **options)


def fit(callbacks, data=None, *, task=None, strategy=None, resume=None, also=(), validate=False, **options):
    if isinstance(callbacks, str):
        callbacks = curricula.techniques(adapter, callbacks, **SCALED)
    saves = any(isinstance(callback, Checkpoint) for callback in also)
    options = {"max_steps": 14, "enable_checkpointing": saves, "num_sanity_val_steps": 0} | options
    trainer = make_trainer(strategy or oracle(), callbacks=[*also, *callbacks], **options)
    task = task or Task()
    data = loader() if data is None else data
    trainer.fit(task, data, loader(SAMPLES) if validate else None, ckpt_path=resume, weights_only=True)
    return task


def saver(folder, **options):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **options or {"every_n_train_steps": 1})


def assert_continues(resumed, whole, step):
    assert_close(resumed.seen, [pair for pair in whole.seen if pair[0] > step], 0)
    assert_close(resumed.state_dict(), whole.state_dict(), 0)
    assert resumed.logs[max(whole.logs)]["data/tokens"] == real_tokens(whole.seen)


@each_once(collate=[curricula.as_tensor, curricula.as_tuple, curricula.as_dict], accumulation=[1, 5])
def test_each_step_gets_full_batches_that_are_easy_and_short_enough(collate, accumulation):
    task = fit("curriculum+truncate", loader(collate_fn=collate), accumulate_grad_batches=accumulation)
    assert [len(ids) for ids in by_step(task.seen).values()] == [4 * accumulation] * 14
    for step, batch in task.seen:
        ids = ids_of(batch)
        assert LENGTHS[ids].max() <= DIFFICULTY(step)
        assert torch.equal(tokens_of(batch), curricula.as_tensor([DOCUMENTS[i] for i in ids])[:, : LENGTH(step)])
    assert LENGTHS[by_step(task.seen)[14]].max() > DIFFICULTY(1)


@pytest.mark.parametrize("names", ["curriculum", "budget", "truncate", "reshape", ALL, "curriculum+budget+reshape"])
def test_logs_what_was_trained_on(names):
    task = fit(names, accumulate_grad_batches=2)
    tokens = accumulate(real_tokens([pair for pair in task.seen if pair[0] == step]) for step in range(1, 15))
    for step, total in enumerate(tokens, 1):
        logs = task.logs[step]
        assert logs["data/tokens"] == total
        assert logs.get("data/difficulty/seqlen") == (DIFFICULTY(step) if "curriculum" in names else None)
        assert logs.get("data/sequence_length") == (None if names in ("curriculum", "budget") else LENGTH(step))
        assert logs.get("data/lr_scale") == (logs["data/batch_size"] / 8 if "budget" in names else None)
        if "reshape" not in names:
            assert logs["data/batch_size"] == len(by_step(task.seen)[step])
    assert task.trainer.callbacks[0].tokens == total


def test_without_a_mask_the_lengths_tell_tokens_from_padding():
    task = fit("budget+truncate", loader(collate_fn=curricula.as_tensor))
    assert task.logs[14]["data/tokens"] == real_tokens(task.seen)


def test_a_logger_gets_the_values_with_their_step(tmp_path):
    logger = CSVLogger(tmp_path)
    logged = {}
    logger.log_metrics = lambda metrics, step: logged.update({step + 1: metrics["data/difficulty/seqlen"]})
    fit("curriculum", logger=logger, log_every_n_steps=2, accumulate_grad_batches=3, max_steps=6)
    assert logged == {step: DIFFICULTY(step) for step in (2, 4, 6)}


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_load_ahead_change_neither_the_order_nor_a_checkpoint(persistent, tmp_path):
    def ahead():
        return loader(num_workers=2, prefetch_factor=4, persistent_workers=persistent)

    task = fit(ALL, ahead(), also=[saver(tmp_path)])
    assert_close(task.seen, fit(ALL).seen, 0)
    assert_continues(fit(ALL, ahead(), resume=tmp_path / "step=3.ckpt"), task, 3)


class Estimating(Task):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def test_a_budget_epoch_has_each_sample_once_and_lightning_knows_its_steps():
    task = fit("budget", task=Estimating(), max_steps=-1, max_epochs=2, accumulate_grad_batches=5)
    epochs = [[ids_of(b) for (_, b), (e, _) in zip(task.seen, task.places, strict=True) if e == i] for i in (0, 1)]
    assert [sorted(i for ids in epoch for i in ids) for epoch in epochs] == [list(range(SAMPLES))] * 2
    assert epochs[0] != epochs[1]
    assert all(tokens_of(batch).numel() <= MAX_TOKENS for _, batch in task.seen)
    assert task.estimate == task.global_step


@pytest.mark.parametrize("strategy", [lambda: "auto", speed, stage_3])
@pytest.mark.parametrize(("scaling", "power"), [("linear", 1), ("sqrt", 0.5)])
def test_the_scaled_rate_is_that_of_a_plain_loop(strategy, scaling, power):
    budget = TokenBudget(METRICS, max_tokens=MAX_TOKENS, lr_scaling=scaling, base_batch_size=8)
    task, plain = fit([budget], strategy=strategy(), accumulate_grad_batches=2), curricula.Guesser()
    optimizer = torch.optim.SGD(plain.parameters(), momentum=0.5)
    for step, ids in by_step(task.seen).items():
        optimizer.param_groups[0]["lr"] = 0.05 * 0.9 ** (step - 1) * (len(ids) / 8) ** power
        optimizer.zero_grad()
        (sum(plain(batch) for at, batch in task.seen if at == step) / 2).backward()
        optimizer.step()
    assert_close(task.model.state_dict(), plain.state_dict())
    assert task.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**14)


@each_once(
    names=["curriculum", "budget", "curriculum+budget+reshape"],
    duration=[{"max_steps": 9}, {"max_steps": -1, "max_epochs": 2}],
)
def test_a_resume_within_an_epoch_or_at_its_last_step_equals_no_stop(names, duration, tmp_path):
    options = {"accumulate_grad_batches": 3, **duration}
    whole = fit(names, also=[saver(tmp_path)], **options)
    epoch = whole.trainer.num_training_batches // 3
    for step in 1, epoch - 1, epoch, epoch + 1:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The order of samples")
            resumed = fit(names, resume=tmp_path / f"step={step}.ckpt", **options)
        assert_continues(resumed, whole, step)
        assert resumed.places == whole.places[3 * step :]


@pytest.mark.parametrize("duration", [{"max_steps": 12}, {"max_steps": -1, "max_epochs": 3}])
@pytest.mark.parametrize(
    "when",
    [{}, {"validate": True}, {"validate": True, "val_check_interval": 6}, {"validate": True, "val_check_interval": 5}],
    ids=["epoch end", "validation at epoch end", "validation between steps", "validation within a step"],
)
def test_a_resume_from_an_epoch_end_or_a_validation_equals_no_stop(when, duration, tmp_path):
    options = {"accumulate_grad_batches": 3, **duration, **when}
    saving = saver(tmp_path, save_on_train_epoch_end="val_check_interval" not in when)
    whole = fit("curriculum+truncate", also=[saving], **options)
    steps = sorted(int(path.stem.removeprefix("step=")) for path in tmp_path.iterdir())[:-1]
    assert len(steps) >= 2
    for step in steps:
        assert_continues(fit("curriculum+truncate", resume=tmp_path / f"step={step}.ckpt", **options), whole, step)


@pytest.mark.parametrize("batches", [6, 7, 13])
def test_a_resume_after_an_exception_within_a_batch_equals_no_stop(batches, tmp_path):
    class Failing(Task):
        def training_step(self, batch, index):
            if len(self.seen) == batches:
                raise OSError("pre-empted")
            return super().training_step(batch, index)

    with pytest.raises(OSError, match="pre-empted"):
        fit(ALL, task=Failing(), also=[OnExceptionCheckpoint(tmp_path, "last")], accumulate_grad_batches=2)
    resumed = fit(ALL, resume=tmp_path / "last.ckpt", accumulate_grad_batches=2)
    assert_continues(resumed, fit(ALL, accumulate_grad_batches=2), batches // 2)


def test_a_checkpoint_saved_after_the_fit_and_a_second_fit_both_go_on(tmp_path):
    whole, first = fit(ALL), fit(ALL, max_steps=5)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_continues(fit(ALL, resume=tmp_path / "last.ckpt"), whole, 5)
    first.trainer.fit_loop.epoch_loop.max_steps = 14
    first.trainer.fit(first, loader())
    assert_close(first.seen, whole.seen, 0)


def test_a_sharded_checkpoint_holds_the_position_too(tmp_path):
    whole = fit(ALL, strategy=speed(checkpoint="sharded"), also=[saver(tmp_path, every_n_train_steps=5)])
    assert (tmp_path / "step=5.ckpt").is_dir()
    assert_continues(fit(ALL, strategy=speed(), resume=tmp_path / "step=5.ckpt"), whole, 5)


def test_callbacks_start_anew_in_a_new_trainer():
    callbacks, data = curricula.techniques(adapter, ALL), CombinedLoader(loader())
    assert_close(fit(callbacks, data).seen, fit(callbacks, data).seen, 0)


def test_the_length_schedule_alone_resumes_with_its_tokens(tmp_path):
    whole = fit("truncate", loader(SAMPLES), also=[saver(tmp_path, save_on_train_epoch_end=True)])
    assert_continues(fit("truncate", loader(SAMPLES), resume=tmp_path / "step=4.ckpt"), whole, 4)


def test_checkpoints_pass_between_runs_with_and_without_the_callbacks(tmp_path):
    fit([], also=[saver(tmp_path / "plain")], max_steps=5)
    added = fit(ALL, resume=tmp_path / "plain/step=5.ckpt", also=[saver(tmp_path)], max_steps=7)
    assert added.logs[6]["data/difficulty/seqlen"] == DIFFICULTY(6)
    assert list(by_step(fit([], resume=tmp_path / "step=6.ckpt", max_steps=8).seen)) == [7, 8]


@pytest.mark.parametrize("names", ["curriculum", "curriculum+budget"])
@pytest.mark.parametrize(("step", "accumulation"), [(5, 1), (5, 3), (12, 1)])
def test_without_a_stored_position_the_order_follows_from_the_step(names, step, accumulation, tmp_path):
    fit([], also=[saver(tmp_path)], max_steps=step)
    added = fit(names, resume=tmp_path / f"step={step}.ckpt", accumulate_grad_batches=accumulation)
    whole = fit(names, accumulate_grad_batches=accumulation)
    assert_close(added.seen, whole.seen[step * accumulation :], 0)


@pytest.mark.parametrize("before", ["plain", "plain to its last batch", "another seed", "cut short"])
def test_after_any_first_epoch_a_budget_epoch_has_each_sample_once(before, tmp_path):
    class Cutting(Task):
        def on_train_batch_start(self, batch, index):
            return -1 if (self.current_epoch, index) == (0, 5) else None

    options = {"max_steps": -1, "max_epochs": 3}
    if before == "cut short":
        task = fit("budget", task=Cutting(), **options)
    else:
        step = 12 if "last batch" in before else 5
        earlier = [TokenBudget(METRICS, max_tokens=MAX_TOKENS, seed=1)] if before == "another seed" else []
        fit(earlier, also=[saver(tmp_path)], max_steps=step)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The order of samples")
            task = fit("budget", resume=tmp_path / f"step={step}.ckpt", **options)
    for epoch in 1, 2:
        batches = [batch for (_, batch), (at, _) in zip(task.seen, task.places, strict=True) if at == epoch]
        assert sorted(i for batch in batches for i in ids_of(batch)) == list(range(SAMPLES))


def test_validation_and_the_users_loader_are_left_alone():
    data = loader()
    task = fit(ALL, data, validate=True, max_steps=2, val_check_interval=1)
    assert_close(task.validated, curricula.as_dict(DOCUMENTS), 0)
    assert [i for batch in data for i in ids_of(batch)] == list(range(SAMPLES))
    assert "batch_to_device" not in vars(task.trainer.strategy)


def test_a_changing_accumulation_and_reloaded_loaders_keep_the_steps_in_line():
    class Reloading(Task):
        def train_dataloader(self):
            return loader(4 + self.current_epoch)

    callbacks = [GradientAccumulationScheduler({1: 3, 2: 2}), *curricula.techniques(adapter, "curriculum")]
    trainer = make_trainer("auto", callbacks=callbacks, reload_dataloaders_every_n_epochs=1, limit_train_batches=4)
    trainer.fit(task := Reloading())
    for step, ids in by_step(task.seen).items():
        assert task.logs[step]["data/batch_size"] == len(ids)
        assert LENGTHS[ids].max() <= task.logs[step]["data/difficulty/seqlen"] == DIFFICULTY(step)


def test_a_search_for_the_learning_rate_uses_up_none_of_the_curriculum(tmp_path):
    finder = LearningRateFinder(num_training_steps=4, update_attr=False)
    task = fit("curriculum+truncate", also=[finder], default_root_dir=tmp_path)
    assert_close(task.seen[-14:], fit("curriculum+truncate").seen, 0)
    assert task.logs[14]["data/tokens"] == real_tokens(task.seen[-14:])


def test_manual_optimization_gets_the_same_batches_and_rates():
    class Manual(Task):
        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()
            self.lr_schedulers().step()

    task = Manual()
    task.automatic_optimization = False
    assert_continues(fit(ALL, task=task), fit(ALL), 0)


def test_added_to_a_manual_run_the_schedules_go_on_from_its_batches(tmp_path):
    class TwoUpdates(Task):
        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            for _ in range(2):
                self.optimizers().step()

    def run(names, **options):
        task = TwoUpdates()
        task.automatic_optimization = False
        return [ids_of(batch) for _, batch in fit(names, task=task, max_steps=10, **options).seen]

    run([], also=[saver(tmp_path)])
    assert run("curriculum", resume=tmp_path / "step=4.ckpt") == run("curriculum")[2:]


def test_a_stored_analysis_drives_a_split_of_its_dataset(tmp_path):
    write_metric(tmp_path, "seqlen", LENGTHS, fingerprint=Fingerprint.of(DOCUMENTS))
    train, _ = random_split(DOCUMENTS, [40, 8], torch.Generator().manual_seed(0))
    callbacks = [Curriculum(tmp_path, by_value={"seqlen": DIFFICULTY}), TokenBudget(tmp_path, max_tokens=MAX_TOKENS)]
    for step, ids in by_step(fit(callbacks, loader(dataset=train)).seen).items():
        assert set(ids) <= set(train.indices) and LENGTHS[ids].max() <= DIFFICULTY(step)
    with pytest.raises(ValueError, match="is of a different dataset: sample 0"):
        fit(callbacks, loader(dataset=DOCUMENTS[::-1]))


def test_what_it_cannot_drive_is_refused():
    class Fetching(Task):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(ValueError, match="training_step takes dataloader_iter"):
        fit("truncate", task=Fetching())
    with pytest.raises(ValueError, match="one DataLoader to train on, but there are several"):
        fit("curriculum", [loader(), loader()])
    with pytest.raises(ValueError, match="overfit_batches repeats the same batches"):
        fit("budget", overfit_batches=2)


@pytest.mark.parametrize("names", ["curriculum+truncate", slow("budget"), ALL])
def test_two_ranks_share_the_steps_of_one_and_each_resumes_the_other(names, tmp_path):
    one = fit(names, also=[saver(tmp_path, every_n_train_steps=5)], accumulate_grad_batches=4)

    def run():
        saving = [saver(tmp_path / "two", every_n_train_steps=5)]
        tasks = [
            fit(names, accumulate_grad_batches=2),
            fit(names, strategy=speed(), accumulate_grad_batches=2, also=saving),
            fit(names, strategy=stage_3(), accumulate_grad_batches=2, resume=tmp_path / "step=5.ckpt"),
        ]
        return [(task.seen, task.state_dict(), task.logs[14]) for task in tasks]

    ranks = on_live_ranks(2, run)
    back = fit(names, accumulate_grad_batches=4, resume=tmp_path / "two/step=5.ckpt")
    runs = [*zip(*ranks, strict=True), [(back.seen, back.state_dict(), back.logs[14])]]
    for first, run in zip([1, 1, 6, 6], runs, strict=True):
        steps = by_step(*(seen for seen, _, _ in run))
        assert steps == {step: ids for step, ids in by_step(one.seen).items() if step >= first}
        for _, weights, logs in run:
            assert_close(weights, one.state_dict())
            assert logs == one.logs[14]


def weighted():
    return [
        Select(METRICS, by_value={"seqlen": 14}, weights={"rarity": 1}),
        TokenBudget(METRICS, max_tokens=MAX_TOKENS),
    ]


def streamed():
    return [TokenBudget({"seqlen": len}, max_tokens=MAX_TOKENS)]


class Turning(Stream):
    def set_epoch(self, epoch):
        self.numbers = [(number + 5 * epoch) % 47 for number in range(47)]


def stream(ranks=1):
    return loader(dataset=Turning(None, lambda: (rank(), ranks) if ranks > 1 else (0, 1)))


def drawn(ranks=1):
    return loader(sampler=WeightedRandomSampler(LENGTHS, 40))


@pytest.mark.parametrize(("callbacks", "data"), [(weighted, drawn), (streamed, stream)])
@each_once(strategy=[oracle, speed], saving=[{}, {"save_on_train_epoch_end": True}])
def test_a_sampler_or_a_stream_resumes_within_an_epoch_and_at_its_end(callbacks, data, strategy, saving, tmp_path):
    options = {"max_steps": -1, "max_epochs": 3, "accumulate_grad_batches": 3}
    with short_windows(), warnings.catch_warnings():
        warnings.filterwarnings("error", "The (order of samples|stream)")
        whole = fit(callbacks(), data(), strategy=strategy(), also=[saver(tmp_path, **saving)], **options)
        epoch = sum(epoch == 0 for epoch, _ in whole.places) // 3
        for step in [epoch, 2 * epoch] if saving else [1, epoch, epoch + 1]:
            resumed = fit(callbacks(), data(), strategy=strategy(), resume=tmp_path / f"step={step}.ckpt", **options)
            assert_continues(resumed, whole, step)
            assert resumed.places == whole.places[3 * step :]


def test_a_stream_goes_on_from_where_max_steps_stopped_it(tmp_path):
    with short_windows():
        whole = fit(streamed(), stream(), max_steps=20)
        fit(streamed(), stream(), max_steps=5).trainer.save_checkpoint(tmp_path / "end.ckpt")
        assert_continues(fit(streamed(), stream(), max_steps=20, resume=tmp_path / "end.ckpt"), whole, 5)


def test_a_streams_batch_that_is_collated_to_none_keeps_the_others_in_step():
    def collate(samples):
        return None if any(sample[0] == 3 for sample in samples) else curricula.as_dict(samples)

    with short_windows():
        task = fit(streamed(), loader(collate_fn=collate, dataset=Stream(range(47))), max_steps=10)
    assert [logs["data/batch_size"] for logs in task.logs.values()] == [len(ids_of(batch)) for _, batch in task.seen]


def test_a_streams_epoch_reaches_persistent_workers():
    with short_windows():
        data = loader(dataset=Turning(None), num_workers=1, persistent_workers=True)
        assert_close(fit(streamed(), data, max_steps=18).seen, fit(streamed(), stream(), max_steps=18).seen, 0)


class Walking:
    start = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.start += 8
        return iter(range(self.start - 8, self.start))


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_reloaded_loader_and_a_second_fit_get_what_the_sampler_gives_next(is_rebuilt):
    class Reloading(Task):
        def train_dataloader(self):
            return loader(sampler=range(8 * self.current_epoch, SAMPLES) if is_rebuilt else walking)

    task, walking, callbacks = Reloading(), Walking(), [Select(METRICS, by_value={"seqlen": 99})]
    trainer = make_trainer(oracle(), callbacks=callbacks, reload_dataloaders_every_n_epochs=1, limit_train_batches=2)
    for trainer.fit_loop.max_epochs in 3, 5:
        trainer.fit(task)
    assert [i for _, batch in task.seen for i in ids_of(batch)] == list(range(40))


def test_the_steps_of_a_stream_with_a_length_are_estimated_only_from_max_steps():
    class Sized(Stream):
        def __len__(self):
            return len(self.numbers)

    data = loader(dataset=Sized(range(47)))
    task = fit(streamed(), data, task=Estimating())
    assert task.estimate == 14
    assert_close(task.seen, fit(streamed(), data).seen, 0)
    with pytest.raises(ValueError, match="Give the Trainer max_steps"):
        fit(streamed(), data, task=Estimating(), max_steps=-1, max_epochs=1)


def test_a_stream_with_a_limit_starts_again_in_each_epoch_and_resumes(tmp_path):
    options = {"max_steps": -1, "max_epochs": 2, "limit_train_batches": 4, "accumulate_grad_batches": 2}
    with short_windows():
        whole = fit(streamed(), stream(), also=[saver(tmp_path)], **options)
        assert whole.places == [(epoch, index) for epoch in (0, 1) for index in range(4)]
        for step in 1, 2, 3:
            assert_continues(fit(streamed(), stream(), resume=tmp_path / f"step={step}.ckpt", **options), whole, step)


@pytest.mark.parametrize(("callbacks", "data"), [(weighted, drawn), (streamed, stream)])
def test_two_ranks_go_on_with_the_sampler_or_the_stream_of_one(callbacks, data, tmp_path):
    with short_windows():
        one = fit(callbacks(), data(), also=[saver(tmp_path, every_n_train_steps=5)], accumulate_grad_batches=4)

    def run():
        with short_windows():
            tasks = [
                fit(callbacks(), data(2), accumulate_grad_batches=2),
                fit(
                    callbacks(), data(2), strategy=stage_3(), accumulate_grad_batches=2, resume=tmp_path / "step=5.ckpt"
                ),
            ]
        return [(task.seen, task.state_dict()) for task in tasks]

    for first, ranks in zip([1, 6], zip(*on_live_ranks(2, run), strict=True), strict=True):
        expected = {step: ids for step, ids in by_step(one.seen).items() if step >= first}
        assert by_step(*(seen for seen, _ in ranks)) == expected
        assert_close(ranks[0][1], one.state_dict())


def test_a_budget_epoch_is_finished_exactly_with_more_batches_a_step(tmp_path):
    options = {"max_steps": -1, "max_epochs": 1}
    before = fit("budget", also=[saver(tmp_path)], **options).seen[:5]

    def run():
        return fit("budget", resume=tmp_path / "step=5.ckpt", accumulate_grad_batches=2, **options).seen

    ranks = on_live_ranks(2, run)
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(i for ids in by_step(before, *ranks).values() for i in ids) == list(range(SAMPLES))


def test_ranks_that_the_sampler_treats_as_one_replica_get_the_same_batches():
    def run():
        task = fit("curriculum", loader(sampler=DistributedSampler(DOCUMENTS, num_replicas=1, rank=0)))
        return task.seen, task.logs

    one = fit("curriculum")
    assert_close(on_live_ranks(2, run), [(one.seen, one.logs)] * 2, 0)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fit([TokenBudget(METRICS, max_tokens=MAX_TOKENS, seed=rank())]), "ranks disagree about the data"),
        (
            lambda: fit("curriculum", loader(dataset=random_split(DOCUMENTS, [40, 8], torch.manual_seed(rank()))[0])),
            "seed any random_split",
        ),
    ],
)
def test_every_rank_refuses_data_that_they_cannot_share(run, message):
    for ok, error in outcomes_on_ranks(2, run):
        assert not ok and message in error
