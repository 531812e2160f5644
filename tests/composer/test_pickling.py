"""The state and the algorithms pickle during a fit, as under plain Composer, and the fit goes on as it would."""

from functools import partial

from composer.algorithms import GradientClipping
from support import curricula
from support.composing import Task, Watch, fit, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.models import Llama
from support.pickling import copy_of
from torch.utils.data import DataLoader

import speed_strategy.composer as adapter


class Guessing(Task):
    def forward(self, batch):
        return self.net(batch)


def test_copies_have_ddps_weights_and_change_nothing():
    def train(algorithms, *events):
        watches = [Watch(event, lambda state: copy_of(state).model.state_dict()) for event in events]
        others = [GradientClipping("norm", 0.5), adapter.Monitor(peak_flops=1e12), adapter.ShardedEMA()]
        options = {"callbacks": list(watches), "max_duration": "2ba", "schedulers": None}
        trainer = fit(Task(partial(Llama, layers=1)), [*others, *algorithms], **options)
        return trainer.state.model.state_dict(), [watch.seen for watch in watches]

    def run():
        events = "after_forward", "after_backward", "batch_end"
        _, expected = train([], *events)
        for config in "stage 2", "stage 3":
            weights, seen = train([speed(config)], *events)
            assert_close(seen, expected)
            assert_close(weights, train([speed(config)])[0], 0)

    on_live_ranks(2, run)


def test_data_algorithms_pickle():
    watch = Watch("batch_end", lambda state: copy_of([state.algorithms, state.dataloader]))
    algorithms = curricula.techniques(adapter, "curriculum+budget+truncate", lr_scaling="linear", base_batch_size=8)
    loader = DataLoader(curricula.DOCUMENTS, 4, collate_fn=curricula.as_dict)
    fit(
        Guessing(curricula.Guesser),
        [*algorithms, speed()],
        train_dataloader=loader,
        callbacks=[watch],
        max_duration="2ba",
    )
    copies, copied_loader = watch.seen[-1]
    assert 0 < watch.seen[0][0][0].tokens < copies[0].tokens == algorithms[0].tokens
    assert len(copied_loader.dataset) == curricula.SAMPLES
