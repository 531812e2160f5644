import warnings
from itertools import accumulate

import composer
import pytest
import torch
from composer.algorithms import SeqLengthWarmup
from composer.core import DataSpec, Event
from composer.loggers import InMemoryLogger
from composer.models import ComposerModel
from composer.optim import ExponentialScheduler
from composer.utils import dist
from support import curricula
from support.curricula import DOCUMENTS, LENGTHS, MAX_TOKENS, SAMPLES, by_step, ids_of, real_tokens, tokens_of
from support.feeding import Stream, short_windows
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from torch.utils.data import DataLoader, WeightedRandomSampler

import speed_strategy.composer as adapter
from speed_strategy.data import Schedule

DIFFICULTY, LENGTH = Schedule.of(curricula.DIFFICULTY), Schedule.of(curricula.LENGTH)
one_thread = curricula.one_thread
ALL = "curriculum+budget+truncate"
SCALED = {"lr_scaling": "linear", "base_batch_size": 8}


class Model(ComposerModel):
    def __init__(self, dropout):
        super().__init__()
        self.model = curricula.Guesser(dropout)

    def forward(self, batch):
        return self.model(batch)

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        self.evaluated = batch
        return self.model(batch)


class Watcher(composer.Callback):
    def __init__(self):
        self.seen, self.places, self.passes, self.rates = [], [], [], []

    def batch_start(self, state, logger):
        self.seen.append((int(state.timestamp.batch) + 1, state.batch))
        self.places.append((int(state.timestamp.epoch), int(state.timestamp.batch_in_epoch)))
        self.passes.append(0)
        self.rates.append(state.optimizers[0].param_groups[0]["lr"])

    def after_backward(self, state, logger):
        self.passes[-1] += 1


def loader(batch_size=4, collate_fn=curricula.as_dict, **options):
    sampler = dist.get_sampler(DOCUMENTS)
    return DataLoader(DOCUMENTS, batch_size, sampler=sampler, collate_fn=collate_fn, **options)


def make_trainer(names, data=None, *, also=(), dropout=0.0, save=None, resume=None, **options):
    warnings.filterwarnings("ignore", module="composer")
    dist.initialize_dist("cpu")
    model, watcher, logger = Model(dropout), Watcher(), InMemoryLogger()
    if save:
        options = {"save_folder": str(save), "save_interval": "1ba", "save_filename": "{batch}.pt"} | options
    trainer = composer.Trainer(
        model=model,
        train_dataloader=loader() if data is None else data,
        optimizers=torch.optim.SGD(model.parameters(), 0.05, momentum=0.5),
        schedulers=ExponentialScheduler(0.9, "1ba"),
        algorithms=[*(curricula.techniques(adapter, names, **SCALED) if names else ()), *also],
        callbacks=watcher,
        loggers=logger,
        load_path=resume and str(resume),
        **{"max_duration": "14ba", "device": "cpu", "progress_bar": False, "seed": 0, "run_name": "run"} | options,
    )
    trainer.watcher, trainer.logs = watcher, logger.data
    return trainer


def results(trainer):
    run = trainer.watcher
    run.weights = {name.removeprefix("module."): value for name, value in trainer.state.model.state_dict().items()}
    run.time = trainer.state.timestamp
    run.logs = {}
    for name, values in trainer.logs.items():
        for time, value in values if name.startswith("data/") else ():
            run.logs.setdefault(int(time.batch), {})[name] = value
    return run


def fit(*args, **options):
    trainer = make_trainer(*args, **options)
    trainer.fit()
    trainer.close()
    return results(trainer)


def assert_continues(resumed, whole, step):
    assert_close(resumed.seen, whole.seen[step:], 0)
    assert_close(resumed.weights, whole.weights, 0)
    assert resumed.places == whole.places[step:]
    assert resumed.logs == {at: logs for at, logs in whole.logs.items() if at > step}
    assert resumed.time.token == whole.time.token


@pytest.mark.parametrize("collate", [curricula.as_tensor, curricula.as_tuple, curricula.as_dict])
def test_each_step_gets_a_full_batch_that_is_easy_and_short_enough(collate):
    run = fit("curriculum+truncate", loader(collate_fn=collate), device_train_microbatch_size=2)
    assert [len(ids) for ids in by_step(run.seen).values()] == [4] * 14
    for step, batch in run.seen:
        ids = ids_of(batch)
        assert LENGTHS[ids].max() <= DIFFICULTY(step)
        assert torch.equal(tokens_of(batch), curricula.as_tensor([DOCUMENTS[i] for i in ids])[:, : LENGTH(step)])


@pytest.mark.parametrize("names", ["curriculum", "budget", "truncate", "reshape", ALL])
def test_the_logs_and_composers_clock_count_what_was_trained_on(names):
    run = fit(names)
    for step, total in enumerate(accumulate(real_tokens([pair]) for pair in run.seen), 1):
        logs = run.logs[step]
        assert logs["data/tokens"] == total
        assert logs.get("data/difficulty/seqlen") == (DIFFICULTY(step) if "curriculum" in names else None)
        assert logs.get("data/sequence_length") == (None if names in ("curriculum", "budget") else LENGTH(step))
    assert int(run.time.token) == sum(tokens_of(batch).numel() for _, batch in run.seen)
    assert int(run.time.sample) == run.logs[14]["data/samples"]


def test_a_duration_in_tokens_follows_the_users_own_count():
    data = DataSpec(loader(), get_num_tokens_in_batch=lambda batch: int(batch["attention_mask"].sum()))
    run = fit("truncate", data, max_duration="150tok")
    assert real_tokens(run.seen[:-1]) < 150 <= real_tokens(run.seen) == int(run.time.token)


def test_a_budget_epoch_has_each_sample_once():
    run = fit("budget", max_duration="2ep")
    for epoch in 0, 1:
        batches = [batch for (_, batch), place in zip(run.seen, run.places, strict=True) if place[0] == epoch]
        assert sorted(i for batch in batches for i in ids_of(batch)) == list(range(SAMPLES))
    assert all(tokens_of(batch).numel() <= MAX_TOKENS for _, batch in run.seen)
    assert set(run.passes) == {1}


def test_the_scaled_rate_is_that_of_a_plain_loop():
    run, plain = fit("budget", device_train_microbatch_size=2), curricula.Guesser()
    optimizer = torch.optim.SGD(plain.parameters(), momentum=0.5)
    assert run.rates == fit("").rates
    for (_, batch), rate in zip(run.seen, run.rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate * len(ids_of(batch)) / 8
        optimizer.zero_grad()
        plain(batch).backward()
        optimizer.step()
    assert_close(list(run.weights.values()), list(plain.state_dict().values()))
    assert max(run.passes) == 2


@pytest.mark.parametrize("names", ["budget", "reshape", "curriculum+budget+reshape"])
def test_a_resume_equals_no_stop(names, tmp_path):
    options = {"dropout": 0.5, "max_duration": "2ep"}
    whole = fit(names, save=tmp_path, **options)
    epoch = len(whole.seen) // 2
    for step in 3, epoch, epoch + 2:
        assert_continues(fit(names, resume=tmp_path / f"{step}.pt", **options), whole, step)


@pytest.mark.parametrize(
    "options", [{"spin_dataloaders": False}, {"train_subset_num_batches": 4}, {"save_interval": "1ep"}]
)
def test_a_resume_equals_no_stop_with_other_options(options, tmp_path):
    options = {"save_interval": "6ba"} | options
    whole = fit("curriculum+truncate", save=tmp_path, **options)
    step = min(int(path.stem) for path in tmp_path.glob("[0-9]*.pt"))
    assert_continues(fit("curriculum+truncate", resume=tmp_path / f"{step}.pt", **options), whole, step)


def test_autoresume_with_workers_that_load_ahead(tmp_path):
    for duration in "5ba", "14ba":
        data = loader(num_workers=1, prefetch_factor=4, persistent_workers=True)
        run = fit(ALL, data, save=tmp_path, autoresume=True, max_duration=duration)
    assert_continues(run, fit(ALL), 5)


def test_a_second_fit_goes_on_and_one_that_resets_the_time_starts_anew():
    data = loader()
    trainer = make_trainer(ALL, data, max_duration="5ba")
    trainer.fit()
    assert trainer.state.dataloader is data
    trainer.fit(duration="9ba")
    trainer.fit(duration="3ba", reset_time=True)
    trainer.close()
    whole = fit(ALL).seen
    assert_close(trainer.watcher.seen, whole + whole[:3], 0)


def test_checkpoints_pass_between_runs_with_and_without_the_algorithms(tmp_path):
    fit("", save=tmp_path / "plain", max_duration="5ba")
    added = fit(ALL, resume=tmp_path / "plain/5.pt", save=tmp_path / "added", max_duration="7ba")
    assert added.logs[6]["data/difficulty/seqlen"] == DIFFICULTY(6)
    assert_close(added.seen, fit(ALL, max_duration="7ba").seen[5:], 0)
    budget = fit("budget", resume=tmp_path / "plain/5.pt", max_duration="2ep")
    second = [pair for pair, (epoch, _) in zip(budget.seen, budget.places, strict=True) if epoch == 1]
    assert sorted(i for _, batch in second for i in ids_of(batch)) == list(range(SAMPLES))
    assert list(by_step(fit("", resume=tmp_path / "added/6.pt", max_duration="8ba").seen)) == [7, 8]


def test_evaluation_is_left_alone():
    trainer = make_trainer(ALL, eval_dataloader=loader(SAMPLES), eval_interval="3ba")
    trainer.fit()
    trainer.close()
    assert_close(trainer.state.model.evaluated, curricula.as_dict(DOCUMENTS), 0)
    assert_close(trainer.watcher.seen, fit(ALL).seen, 0)


def test_what_it_cannot_work_with_is_refused():
    trainer = make_trainer("budget")
    # Composer itself allows "auto" only on a GPU.
    trainer.state.auto_microbatching = True
    with pytest.raises(ValueError, match='device_train_microbatch_size="auto" can\'t follow'):
        trainer.engine.run_event(Event.FIT_START)
    trainer.close()
    trainer = make_trainer("truncate")
    trainer.state.algorithms.append(SeqLengthWarmup())
    with pytest.raises(ValueError, match="would both cut batches"):
        trainer.state.algorithms[0].apply(Event.FIT_START, trainer.state, trainer.logger)
    trainer.close()


def test_two_ranks_share_the_steps_of_one_and_each_resumes_the_other(tmp_path):
    names = "curriculum+truncate"
    one = fit(names, loader(8), save=tmp_path / "one")

    def run():
        runs = [fit(names, save=tmp_path / "two"), fit(names, resume=tmp_path / "one/5.pt")]
        return [vars(run) for run in runs]

    ranks = on_live_ranks(2, run)
    back = vars(fit(names, loader(8), resume=tmp_path / "two/5.pt"))
    for first, runs in zip([1, 6, 6], [*zip(*ranks, strict=True), [back]], strict=True):
        assert by_step(*(run["seen"] for run in runs)) == by_step(one.seen[first - 1 :])
        for run in runs:
            assert_close(run["weights"], one.weights)
            assert run["logs"][14] == one.logs[14]


@pytest.mark.parametrize("ranks", [1, 2])
def test_speed_changes_neither_the_batches_nor_the_result(ranks, tmp_path):
    def run():
        options = {"device_train_microbatch_size": 2, "max_duration": "10ba"}
        names, stage_3 = "curriculum+budget+reshape", adapter.Speed(stage=3, min_sharded_size=40)
        plain, fast = fit(names, **options), fit(names, also=[adapter.Speed()], save=tmp_path, **options)
        assert_close(fast.seen, plain.seen, 0)
        for other in fast, fit(names, also=[stage_3], resume=tmp_path / "4.pt", **options):
            assert_close(other.weights, plain.weights)
            assert other.logs[10] == plain.logs[10]

    on_live_ranks(ranks, run)


def test_two_ranks_finish_the_budget_epoch_of_one_in_as_many_backward_passes_each(tmp_path):
    before = fit("budget", save=tmp_path, max_duration="1ep").seen[:5]

    def run():
        return vars(fit("budget", resume=tmp_path / "5.pt", max_duration="1ep", device_train_microbatch_size=1))

    first, second = on_live_ranks(2, run)
    assert first["passes"] == second["passes"] and max(first["passes"]) > 1
    steps = by_step(before, first["seen"], second["seen"])
    assert sorted(i for ids in steps.values() for i in ids) == list(range(SAMPLES))


def weighted():
    select = adapter.Select(curricula.METRICS, by_value={"seqlen": 14}, weights={"rarity": 1})
    data = DataLoader(DOCUMENTS, 4, sampler=WeightedRandomSampler(LENGTHS, 40), collate_fn=curricula.as_dict)
    return {"names": "budget", "data": data, "also": [select]}


def streamed(kind=Stream):
    data = DataLoader(
        kind(range(30), lambda: (dist.get_global_rank(), dist.get_world_size())), 4, collate_fn=curricula.as_dict
    )
    return {"names": "", "data": data, "also": [adapter.TokenBudget({"seqlen": len}, max_tokens=MAX_TOKENS)]}


@pytest.mark.parametrize(("setup", "spin"), [(weighted, True), (streamed, True), (streamed, False)])
def test_a_sampler_or_a_stream_resumes_within_an_epoch_and_at_its_end(setup, spin, tmp_path):
    with short_windows():
        whole = fit(**setup(), save=tmp_path, max_duration="20ba")
        epoch = sum(epoch == 0 for epoch, _ in whole.places)
        for step in 1, epoch, epoch + 2:
            resumed = fit(**setup(), resume=tmp_path / f"{step}.pt", max_duration="20ba", spin_dataloaders=spin)
            assert_continues(resumed, whole, step)


def test_two_ranks_finish_the_epoch_of_a_stream_that_one_began(tmp_path):
    with short_windows():
        before = fit(**streamed(), save=tmp_path, max_duration="4ba").seen

    def run():
        with short_windows():
            run = fit(**streamed(), resume=tmp_path / "4.pt")
        return [pair for pair, (epoch, _) in zip(run.seen, run.places, strict=True) if epoch == 0]

    steps = by_step(before, *on_live_ranks(2, run))
    assert sorted(i for ids in steps.values() for i in set(ids)) == list(range(30))


def test_a_stream_that_composer_would_resume_itself_is_refused():
    class Stateful(Stream):
        def load_state_dict(self, state):
            raise AssertionError

    with pytest.raises(ValueError, match="Composer would resume Stateful from its own count"):
        fit(**streamed(Stateful))
