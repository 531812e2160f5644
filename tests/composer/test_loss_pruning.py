import warnings

import composer
import pytest
import torch.nn.functional as F
from composer.algorithms import MixUp
from composer.core import DataSpec
from composer.models import ComposerClassifier, ComposerModel
from composer.utils import dist
from support import curricula, pruning
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.pruning import DATASET, OPTIONS, STEPS, by_step, ids_of, parameters, replay
from support.recipes import with_sections
from support.runs import checkpoint
from torch.utils.data import DataLoader

from speed_strategy.composer import LossPruning, Packing, Select, Speed
from speed_strategy.data import weighted_mean

one_thread = curricula.one_thread


class Watcher(composer.Callback):
    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        self.seen.append((int(state.timestamp.batch) + 1, ids_of(state.batch[0])))

    def batch_end(self, state, logger):
        if dist.get_global_rank() == 0:
            state.algorithms[-1].state_dict()


def explicit(logits, labels):
    return weighted_mean(F.cross_entropy(logits, labels, reduction="none"))


def fit(*also, loss=None, save=None, **options):
    warnings.filterwarnings("ignore", module="composer")
    dist.initialize_dist("cpu")
    model, watcher = ComposerClassifier(pruning.network(), 3, **{"loss_fn": loss} if loss else {}), Watcher()
    if save:
        options |= {"save_folder": str(save[0]), "save_interval": f"{save[1]}ba", "save_filename": "{batch}.pt"}
    trainer = composer.Trainer(
        model=model,
        train_dataloader=DataLoader(DATASET, 4 // dist.get_world_size(), sampler=dist.get_sampler(DATASET)),
        optimizers=pruning.sgd(model),
        algorithms=[*also, LossPruning(**OPTIONS)],
        callbacks=watcher,
        **{"max_duration": f"{STEPS}ba", "device": "cpu", "progress_bar": False, "run_name": "run"} | options,
    )
    try:
        trainer.fit()
    finally:
        trainer.close()
    return watcher.seen, parameters(model)


@pytest.mark.parametrize(("loss", "rows"), [(None, 4), (None, 3), (explicit, 1)])
def test_micro_batches_train_as_a_plain_loop_does(loss, rows):
    seen, trained = fit(loss=loss, device_train_microbatch_size=rows)
    assert_close(trained, replay(by_step(seen)))


def test_a_run_of_one_epoch_sees_every_sample():
    assert sorted(i for _, ids in fit(max_duration="1ep")[0] for i in ids) == list(range(len(DATASET)))


def test_a_run_in_epochs_anneals_behind_another_data_algorithm():
    seen, _ = fit(Select({"any": pruning.LABELS}, by_value={"any": 3}), max_duration="5ep")
    assert len(seen) == 35 and seen[:31] == fit(max_duration="140sp")[0][:31]


@pytest.mark.parametrize("sharded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_ranks_train_as_one_and_resume_at_another_world_size(sharded, tmp_path):
    def run():
        whole = fit(*[Speed()] * sharded, save=(tmp_path / "two", 5), device_train_microbatch_size=1)
        return whole, fit(*[Speed()] * sharded, load_path=str(tmp_path / "13.pt"))

    steps = by_step(fit(*[Speed()] * sharded, save=(tmp_path, 13))[0])
    runs = dict(zip([0, 13], zip(*on_live_ranks(2, run), strict=True), strict=True))
    runs |= {step: [fit(*[Speed()] * sharded, load_path=str(tmp_path / f"two/{step}.pt"))] for step in (5, 10, 20)}
    for step, ranks in runs.items():
        assert by_step(*(seen for seen, _ in ranks)) == {at: ids for at, ids in steps.items() if at > step}
        assert_close(ranks[0][1], replay(steps))


def test_micro_batches_of_packed_rows_give_each_document_its_weight_and_its_loss():
    class Language(ComposerModel):
        def forward(self, batch):
            return self.model.loss(batch)

        def loss(self, outputs, batch):
            return outputs

    class Noting(composer.Callback):
        def batch_start(self, state, logger):
            seen.append((algorithm.feed.ids, algorithm.feed.weights))

    def count(batch):
        return {"total": batch["labels"].numel(), "loss_generating": int((batch["labels"][:, 1:] != -100).sum())}

    model, algorithm, seen = Language(), LossPruning(), []
    model.model, data = pruning.Bigrams(), DataLoader(curricula.DOCUMENTS, 2, collate_fn=pruning.with_labels)
    composer.Trainer(
        model=model,
        train_dataloader=DataSpec(data, get_num_tokens_in_batch=count),
        optimizers=pruning.sgd(model),
        algorithms=[algorithm, Packing(curricula.METRICS, row_length=24)],
        callbacks=Noting(),
        device_train_microbatch_size=1,
        accumulate_train_batch_on_tokens=True,
        **{"max_duration": "25ba", "device": "cpu", "progress_bar": False},
    ).fit()
    assert_close((parameters(model), algorithm.state_dict()["losses"]), pruning.replay_documents(seen))


@pytest.mark.parametrize(
    ("also", "loss", "message"),
    [
        ([], lambda logits, _: logits.mean(), "got no loss"),
        ([], lambda logits, labels: explicit(logits[1:], labels[1:]), "4 samples but got 3 rows"),
        ([MixUp()], None, "MixUp mixes"),
    ],
)
def test_what_cant_be_weighted_is_refused(also, loss, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        fit(*also, loss=loss)


@pytest.mark.parametrize("packing", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_recipes_backends_train_alike_and_resume_each_other(speed_run, packing):
    section = ["loss_pruning={keep: 0.6, anneal: 0}", "model.config.num_hidden_layers=1", f"data.packing={packing}"]
    for more in (
        ["trainer.max_steps=13"],
        ["trainer.max_steps=8", "backend=composer"],
        ["trainer.max_steps=10", "resume=runs/tiny-002"],
        ["trainer.max_steps=13", "resume=runs/tiny-003", "backend=composer"],
    ):
        status, _, error = speed_run(*with_sections(), *section, *more)
        assert status == 0, error
    for key in "state_dict", "sequence_losses":
        assert_close(checkpoint("tiny-004")[key], checkpoint("tiny-001")[key])
