import pytest
from support.clocks import StoppedClock, phases
from support.composing import Task, Watch, fit, loader, logged, speed
from support.ranks import on_ranks

from speed_strategy.composer import Monitor
from speed_strategy.zero import profiling

# With two micro-batches.
EXPECTED = {"data": 1, "forward": 20, "backward": 200, "communication": 0, "optimizer": 1000}


def fit_costly(clock, algorithms, callbacks=(), **options):
    class Costly(Task):
        def loss(self, outputs, batch):
            return clock.costly(outputs, forward=10, backward=100)

        def eval_forward(self, batch, outputs=None):
            return clock.spend(1e6 if outputs is None else 0, super().eval_forward(batch, outputs))

    task = Costly()
    batches = loader(task.dataset())
    collate = batches.collate_fn
    batches.collate_fn = lambda samples: clock.spend(1, collate(samples))
    trainer = fit(
        task,
        algorithms,
        optimizer=lambda model: clock.optimizer(model, 1000),
        train_dataloader=batches,
        device_train_microbatch_size=batches.batch_size // 2,
        eval_dataloader=loader(task.dataset()),
        eval_interval="3ba",
        callbacks=[Watch("batch_checkpoint", lambda _: clock.spend(1e6)), *callbacks],
        **options,
    )
    trainer.close()
    return trainer


@pytest.mark.parametrize("with_speed", [False, True])
def test_each_phase_gets_its_own_time_and_evaluation_and_saving_none(with_speed, monkeypatch):
    monitor = Monitor(every_n_steps=4, flops_per_token=50, peak_flops=1000)
    trainer = fit_costly(StoppedClock(monkeypatch), [monitor, speed()] if with_speed else [monitor])
    assert phases(monitor.latest) == EXPECTED
    assert logged(trainer, "speed/tokens", "speed/mfu") == {
        "speed/tokens_per_second": pytest.approx([16 / 1.221] * 3),
        "speed/mfu": pytest.approx([16 / 1.221 / 20] * 3),
    }
    assert not profiling._observers


def test_ddp_s_wait_is_communication():
    def run():
        clock, monitor = StoppedClock(), Monitor(peak_flops=1)
        slow = Watch("fit_start", lambda state: state.model.register_comm_hook(None, clock.slow_reduction(monitor, 77)))
        fit_costly(clock, [monitor], [slow], max_duration="2ba", ddp_sync_strategy="single_auto_sync")
        return monitor.latest

    for reading in on_ranks(2, run):
        assert (phases(reading), reading.tokens) == (EXPECTED | {"communication": 77}, 32)


def test_a_checkpoint_resumes_with_or_without_it(tmp_path):
    fit(Task(), [Monitor(peak_flops=1)], max_duration="3ba", save_folder=str(tmp_path)).close()
    path, monitor = str(tmp_path / "latest-rank0.pt"), Monitor(peak_flops=1)
    for algorithms in ([], [monitor]):
        fit(Task(), algorithms, max_duration="5ba", load_path=path).close()
    assert (monitor.latest.step, monitor.latest.steps) == (5, 2)
