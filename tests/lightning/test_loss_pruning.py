from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint
from support import curricula, pruning
from support.fitting import assert_close, make_trainer, oracle, speed, stage_3
from support.gpus import accelerator, needs_simulator, on_gpus, probes
from support.live_ranks import on_live_ranks
from support.pruning import DATASET, OPTIONS, STEPS, by_step, ids_of, parameters, replay
from support.ranks import rank
from support.tiny_models import tiny_model
from torch import nn
from torch.utils.data import DataLoader, Subset

from speed_strategy.data import DataAnalyzer, weighted_mean
from speed_strategy.lightning import LossPruning, Packing, SequenceLengthWarmup, TokenBudget

one_thread = curricula.one_thread
LOSSES = {
    "standard": F.cross_entropy,
    "in a dict": lambda logits, labels: {"loss": F.cross_entropy(logits, labels)},
    "explicit": lambda logits, labels: weighted_mean(F.cross_entropy(logits, labels, reduction="none")),
}


class Task(pl.LightningModule):
    def __init__(self, loss=F.cross_entropy):
        super().__init__()
        self.model, self.loss, self.seen = pruning.network(), loss, []

    def training_step(self, batch):
        self.seen.append((self.global_step + 1, ids_of(batch[0])))
        return self.loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return pruning.sgd(self)


class Manual(Task):
    def __init__(self, loss):
        super().__init__(loss)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def fit(task=None, *also, callback=None, strategy=None, batch_size=4, data=None, resume=None, **options):
    task, saves = Task() if task is None else task, any(isinstance(each, Checkpoint) for each in also)
    options = {"max_steps": STEPS, "enable_checkpointing": saves} | options
    trainer = make_trainer(strategy or oracle(), callbacks=[*also, callback or LossPruning(**OPTIONS)], **options)
    trainer.fit(task, data or DataLoader(DATASET, batch_size), ckpt_path=resume, weights_only=True)
    return task


def saver(folder, every):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)


@pytest.mark.parametrize(
    ("kind", "loss", "accumulation"), [(Task, "standard", 1), (Task, "in a dict", 2), (Manual, "explicit", 1)]
)
def test_trains_as_a_plain_loop_does(kind, loss, accumulation):
    task = fit(kind(LOSSES[loss]), batch_size=4 // accumulation, accumulate_grad_batches=accumulation)
    assert_close(parameters(task), replay(by_step(task.seen)))


@pytest.mark.parametrize(("epochs", "keep"), [(1, 0.7), (2, 0.25)])
def test_a_run_too_short_to_prune_sees_every_sample(epochs, keep):
    task = fit(callback=LossPruning(keep=keep), max_steps=-1, max_epochs=epochs)
    assert {i for _, ids in task.seen for i in ids} == set(range(len(DATASET)))


def test_an_analysis_prunes_the_first_pass_and_a_stale_one_is_refused(tmp_path):
    first = pruning.INPUTS[:, 0].exp()
    functions = {"metric_names": ["loss"], "metric_functions": [lambda batch: batch[0][:, 0].exp()]}
    DataAnalyzer(DATASET, **functions, save_path=tmp_path).run_map_reduce()
    task = fit(callback=LossPruning(tmp_path, until_step=8), max_steps=24)
    assert_close(parameters(task), replay(by_step(task.seen), (7, 7, 10), first))
    with pytest.raises(ValueError, match="different dataset"):
        fit(callback=LossPruning(tmp_path), data=DataLoader(list(Subset(DATASET, range(39, -1, -1))), 4))


def test_an_epoch_has_seventy_percent_of_the_steps_and_a_new_trainer_starts_anew():
    callback = LossPruning()
    tasks = [fit(callback=callback, max_steps=-1, max_epochs=5) for _ in range(2)]
    assert tasks[0].trainer.estimated_stepping_batches == len(tasks[0].seen) == 35
    assert tasks[0].seen == tasks[1].seen


@pytest.mark.parametrize(
    "strategy",
    [oracle, *(pytest.param(each, marks=pytest.mark.slow) for each in (stage_3, partial(speed, checkpoint="sharded")))],
)
def test_ranks_train_as_one_and_resume_at_another_world_size(strategy, tmp_path):
    def run():
        whole = fit(None, saver(tmp_path / "two", 5), strategy=strategy(), batch_size=2)
        resumed = fit(strategy=strategy(), batch_size=1, accumulate_grad_batches=2, resume=tmp_path / "step=13.ckpt")
        return [(task.seen, parameters(task)) for task in (whole, resumed)]

    steps = by_step(fit(None, saver(tmp_path, 13)).seen)
    runs = dict(zip([0, 13], zip(*on_live_ranks(2, run), strict=True), strict=True))
    # Within the first pass, at its end, and within a pruned one.
    for step in 5, 10, 20:
        task = fit(strategy=speed(), resume=tmp_path / f"two/step={step}.ckpt")
        runs[step] = [(task.seen, parameters(task))]
    for step, ranks in runs.items():
        assert by_step(*(seen for seen, _ in ranks)) == {at: ids for at, ids in steps.items() if at > step}
        assert_close(ranks[0][1], replay(steps))


def test_one_rank_may_read_the_state_or_save_after_its_own_failure(tmp_path):
    class Failing(Task):
        def on_train_batch_start(self, batch, index):
            if rank() == 0 and self.trainer.callbacks[0].state_dict()["step"] == 12:
                raise MemoryError

    def run():
        with pytest.raises(MemoryError if rank() == 0 else RuntimeError):
            fit(Failing(), OnExceptionCheckpoint(tmp_path), strategy=speed(), batch_size=2)

    on_live_ranks(2, run)
    (path,) = tmp_path.glob("on_exception*")
    assert len(fit(resume=path).seen) == STEPS - 12


@pytest.mark.parametrize("kind", [partial(TokenBudget, max_tokens=40), partial(Packing, row_length=24)])
def test_each_documents_tokens_have_its_weight_and_give_its_loss(kind):
    class Language(Task):
        def training_step(self, batch):
            if torch.is_grad_enabled():
                self.seen.append((callback.feed.ids, callback.feed.weights))
            return self.model.loss(batch)

    task, callback, data = Language(), LossPruning(), DataLoader(curricula.DOCUMENTS, 2, collate_fn=pruning.with_labels)
    task.model = pruning.Bigrams()
    fit(task, kind(curricula.METRICS), callback=callback, data=data, strategy=speed(), max_steps=25)
    assert_close((parameters(task), callback.state_dict()["losses"]), pruning.replay_documents(task.seen))


@pytest.mark.parametrize("packs", [False, True])
def test_a_transformers_models_own_loss_trains_as_weighted_mean_does(packs):
    def explicit(model, batch):
        logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        return weighted_mean(F.cross_entropy(logits.mT, labels, reduction="none"), labels != -100)

    class Language(Task):
        def training_step(self, batch):
            return self.loss(self.model, batch)

    def trained(loss, strategy):
        task, callback = Language(loss), LossPruning(anneal=0)
        task.model = tiny_model("llama", num_hidden_layers=1).train()
        data = DataLoader(curricula.DOCUMENTS, 3 if packs else 12, collate_fn=pruning.with_labels)
        also = [Packing(curricula.METRICS, row_length=40)] * packs
        fit(task, *also, callback=callback, data=data, strategy=strategy, max_steps=11)
        assert callback.state_dict()["chosen"]["weights"].max() > 1
        return parameters(task), callback.state_dict()["losses"]

    assert_close(trained(lambda model, batch: model(**batch).loss, speed()), trained(explicit, oracle()))


def longest_first(documents):
    return pruning.with_labels(sorted(documents, key=len, reverse=True))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_collate_fn_that_sorts_is_refused(workers):
    with pytest.raises(ValueError, match="the collate_fn sorts them"):
        fit(data=DataLoader(curricula.DOCUMENTS, 4, collate_fn=longest_first, num_workers=workers))


@pytest.mark.parametrize("width", [2, 16])
def test_a_standard_loss_is_found_where_fusion_has_taken_it_over(width):
    def trained(strategy):
        task = Task()
        task.model = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))
        # A layer with an output for each of its rows is taken for a head.
        task.token_types = nn.Embedding(3, 1).requires_grad_(False)
        task.model.register_forward_hook(lambda _, __, logits: kinds.add(type(logits)))
        return parameters(fit(task, strategy=strategy, max_steps=17))

    kinds = set()
    assert_close(trained(speed()), trained(oracle()))
    assert len(kinds) == 2


@pytest.mark.parametrize(
    ("whole", "loss"), [(False, "standard"), pytest.param(True, "explicit", marks=pytest.mark.slow)]
)
def test_compiled_code_trains_alike(whole, loss):
    task = Task(LOSSES[loss])
    if not whole:
        task.model.compile(backend="aot_eager")
    fit(torch.compile(task, backend="aot_eager") if whole else task, callback=LossPruning(anneal=0), max_steps=17)
    assert_close(parameters(task), replay(by_step(task.seen), (10, 7)))


def dropping_the_result(logits, labels):
    weighted_mean(losses := F.cross_entropy(logits, labels, reduction="none"))
    return losses.mean()


@pytest.mark.parametrize("kind", [Task, Manual])
@pytest.mark.parametrize(
    ("loss", "message"), [(lambda logits, _: logits.mean(), "got no loss"), (dropping_the_result, "have no weights")]
)
def test_missing_or_unweighted_losses_fail_at_the_first_step(kind, loss, message):
    task = kind(loss)
    with pytest.raises(RuntimeError, match=message):
        fit(task)
    assert len(task.seen) == 1 and "training_step" not in vars(task) | vars(task.trainer.strategy)


def test_a_reshaping_warm_up_is_refused():
    with pytest.raises(ValueError, match='mode="truncate"'):
        fit(None, SequenceLengthWarmup(curricula.LENGTH, mode="reshape"))


@pytest.mark.gpu
def test_gpus_train_as_a_plain_loop_does_under_loss_scaling():
    def run(precision):
        options = {"accelerator": accelerator(), "max_steps": 17, "precision": precision}
        task = fit(callback=LossPruning(anneal=0), strategy=speed(), batch_size=2, **options)
        return task.seen, parameters(task)

    for ranks, tolerance in zip(
        zip(*on_gpus("nccl", lambda: [run("32-true"), run("16-mixed")]), strict=True), (1e-5, 2e-3), strict=True
    ):
        assert_close(ranks[0][1], replay(by_step(*(seen for seen, _ in ranks)), (10, 7)), tolerance)


@pytest.mark.gpu
@needs_simulator
def test_an_ordinary_step_doesnt_wait_for_the_gpu():
    class Watched(Task):
        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_start(self, *_):
            self.recording = probes.recording()
            self.log_of_step = self.recording.__enter__()

        def on_train_batch_end(self, *_):
            self.recording.__exit__(None, None, None)
            self.seen.append([wait for wait in self.log_of_step.waits if wait.drains])

    waits = on_gpus("one", lambda: fit(Watched(), strategy=speed(), accelerator=accelerator(), max_steps=12).seen)[0]
    assert waits[0] and not any(waits[8:])
