"""`Speed(sequence_parallel=N)` trains what one device trains, and counts each sample once."""

import os

import pytest
import torch
from composer.callbacks import LRMonitor
from composer.models import HuggingFaceModel
from composer.utils import dist
from support.cases import slow
from support.composing import fit, logged, make_trainer, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.splitting import (
    LENGTH,
    ROWS,
    STAGES,
    STEPS,
    assert_recipe_matches_one_device,
    counting_exchanges,
    examples,
    on_one_device,
    optimizer_of,
    tiny,
)
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from speed_strategy.composer import SequenceLengthWarmup, Speed, TokenBudget


class Task(HuggingFaceModel):
    def get_metrics(self, is_train=False):
        return {} if is_train else {"first": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(batch["input_ids"][:, 0].float())


def loader(count):
    return DataLoader(data := examples(count), ROWS, sampler=dist.get_sampler(data))


def trainer_for(algorithms, **options):
    options |= {"train_dataloader": loader(2 * ROWS * STEPS), "max_duration": "1ep", "schedulers": lambda state: 1.0}
    return make_trainer(Task(tiny()), algorithms, optimizer_of, **options)


@pytest.mark.parametrize("stage", [3, slow(1), slow(2)])
def test_usual_sampler_divides_the_data_among_the_groups(stage):
    def train():
        # The second group's last sample is padding.
        trainer = trainer_for([speed(sequence_parallel=2, **STAGES[stage])], eval_dataloader=loader(11))
        with counting_exchanges() as exchanges:
            trainer.fit()
        state, samples = trainer.state, 2 * ROWS * STEPS
        assert exchanges and state.train_dataloader.sampler.num_replicas == 4
        assert (state.timestamp.sample, state.timestamp.token) == (samples, samples * LENGTH)
        assert_close(state.model.module.model.state_dict(), on_one_device(groups=2))
        firsts = torch.stack([example["input_ids"][0] for example in examples(11)])
        assert logged(trainer, "metrics") == {"metrics/eval/first": [pytest.approx(firsts.float().mean().item())]}

    on_live_ranks(4, train)


@pytest.mark.parametrize("order", [1, slow(-1)])
def test_warm_up_counts_tokens_once(order):
    def train():
        warmup = SequenceLengthWarmup(schedule={"values": [10, 20], "until": [2]})
        (trainer := trainer_for([warmup, speed(sequence_parallel=2)][::order])).fit()
        return int(trainer.state.timestamp.token)

    assert on_live_ranks(4, train) == [2 * ROWS * (10 + 10 + 20 + 20)] * 4


def test_token_budget_divides_the_data_among_the_groups():
    def train():
        budget = TokenBudget({"seqlen": [LENGTH] * 2 * ROWS * STEPS}, max_tokens=ROWS * LENGTH)
        (trainer := trainer_for([budget, speed(sequence_parallel=2)])).fit()
        trainer.fit(duration="1ep")
        return int(trainer.state.timestamp.batch), int(trainer.state.timestamp.sample), budget.tokens

    tokens = sum(int(example["attention_mask"].sum()) for example in examples(2 * ROWS * STEPS))
    assert on_live_ranks(4, train) == [(2 * STEPS, 4 * ROWS * STEPS, 2 * tokens)] * 4


def test_schedule_of_a_deepspeed_config_spans_the_groups_steps():
    def train():
        params = {"warmup_max_lr": 0.1, "warmup_num_steps": 2, "total_num_steps": "auto"}
        config = {"zero_optimization": {"stage": 2}, "scheduler": {"type": "WarmupDecayLR", "params": params}}

        def rates(size):
            algorithms = [Speed(config=config, sequence_parallel=size)]
            options = {"train_dataloader": loader(4 // size * ROWS * STEPS), "max_duration": "1ep", "schedulers": None}
            trainer = fit(Task(tiny()), algorithms, optimizer=optimizer_of, callbacks=[LRMonitor()], **options)
            return logged(trainer, "lr-")

        assert rates(2) == rates(1) != {}

    on_live_ranks(4, train)


def test_recipe_matches_one_device(recipe_file):
    assert_recipe_matches_one_device(os.getcwd(), 2, ["backend=composer", "trainer.accumulate_grad_batches=2"])
