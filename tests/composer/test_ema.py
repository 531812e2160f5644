"""`ShardedEMA` beside `Speed` gives what torch's `AveragedModel` gives under DDP."""

import torch
from composer.utils import dist
from support.cases import each_once
from support.composing import MixedPrecisionCPU, Task, Watch, fit, logged, make_trainer, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks, once
from support.ranks import on_ranks
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from speed_strategy.composer import ShardedEMA


def ema():
    return ShardedEMA(decay=0.7)


def evaluated(task):
    batches = DataLoader(data := task.dataset(), 8, sampler=dist.get_sampler(data, shuffle=False))
    return {"eval_dataloader": batches, "eval_interval": "2ba", "eval_subset_num_batches": 1}


@each_once(config=["stage 2", "ddp", "stage 3, all in a file"], ranks=[2, 1])
def test_matches_torchs_average_over_two_fits(config, ranks):
    def by_torch():
        task, averaged = Task(), AveragedModel(Task(), multi_avg_fn=get_ema_multi_avg_fn(0.7))
        watch = Watch("batch_end", lambda _: averaged.update_parameters(task))
        losses = logged(fit(task, [], max_duration="9ba", callbacks=[watch]), "loss")
        scored = make_trainer(averaged.module.requires_grad_(), [], **evaluated(task))
        scored.eval()
        return averaged.module.state_dict(), losses, logged(scored, "metrics/eval")["metrics/eval/mean"][-1]

    def check():
        task, others = Task(), [] if config == "ddp" else [speed(config)]
        trainer = fit(task, [ema(), *others], max_duration="6ba", **evaluated(task))
        trainer.eval()
        trainer.fit(duration="3ba")
        trainer.eval()
        scores = logged(trainer, "metrics/eval")["metrics/eval/mean"]
        assert_close((task.state_dict(), logged(trainer, "loss"), scores[-1]), once(by_torch))
        assert_close(scores[2], scores[3])  # The last evaluation in the first fit, and the one after it.

    on_live_ranks(ranks, check)


def test_resuming_changes_no_bit_and_the_file_has_the_average_as_its_model(tmp_path):
    def run(algorithms, **options):
        task = Task()
        trainer = fit(task, algorithms, max_duration="6ba", device=MixedPrecisionCPU(), precision="amp_bf16", **options)
        return trainer, task.state_dict()

    def on_two():
        saving = {"save_folder": str(tmp_path), "save_interval": "3ba", "save_filename": "{batch}.pt"}
        trainer, expected = run([speed("stage 3"), ema()], save_latest_filename=None, **saving)
        trainer.save_checkpoint(str(tmp_path / "after.pt"))
        assert_close(run([speed("stage 3"), ema()], load_path=str(tmp_path / "3.pt"))[1], expected, 0)
        return expected

    def state_in(name):
        state = torch.load(tmp_path / name, weights_only=False)["state"]
        return state["model"], dict(state["algorithms"])["ShardedEMA"]["training"]

    def on_one():
        trainer = make_trainer(Task(), [speed(), ema()], load_path=str(tmp_path / "after.pt"))
        trainer.state.callbacks.append(watch := Watch("batch_start", lambda state: state.model.net.gain.item()))
        trainer.fit(duration="1ba")
        return watch.seen

    expected = on_ranks(2, on_two)[0]
    assert_close(dict(state_in("6.pt")[0]), dict(expected), 0)
    assert_close(state_in("after.pt"), state_in("6.pt"), 0)
    assert on_ranks(1, on_one)[0] == [state_in("6.pt")[1]["net.gain"].item()] != [expected["net.gain"].item()]
