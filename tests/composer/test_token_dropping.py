"""`TokenDropping` in real fits. tests/data/test_token_dropping.py checks the arithmetic of one pass."""

import pytest
import torch
from composer import Trainer
from composer.loggers import InMemoryLogger
from composer.models import ComposerModel
from composer.utils import dist
from support.families import assert_close, build
from support.fitting import adamw
from support.ranks import on_ranks
from support.routing import Routed, tokens
from torch.utils.data import DataLoader

from speed_strategy.composer import TokenDropping
from speed_strategy.data.token_dropping import TokenDropper

RAMP = {"start": 2, "end": 20, "steps": 4, "multiple_of": 2}
KEPT = [6, 10, 14, 20]


class Language(ComposerModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = build("llama", num_hidden_layers=4, use_cache=False)
        self.lengths = []
        self.model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(self.watch)

    def watch(self, module, args):
        self.lengths.append((module.training, args[0].shape[1]))

    def forward(self, batch):
        return self.model(batch, labels=batch).loss

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        return self(batch)


def loader():
    tokens = torch.randint(3, 60, (32, 20), generator=torch.Generator().manual_seed(0))
    return DataLoader(tokens, 4, sampler=dist.get_sampler(tokens))


def make_trainer(model, algorithms, **options):
    defaults = {
        "train_dataloader": loader(), "optimizers": adamw(model), "max_duration": "4ba", "device": "cpu",
        "device_train_microbatch_size": 2, "loggers": [InMemoryLogger()], "progress_bar": False, "run_name": "run",
    }  # fmt: skip
    return Trainer(model=model, algorithms=algorithms, **defaults | options)


def fit(algorithms, **options):
    model = Language()
    trainer = make_trainer(model, algorithms, **options)
    trainer.fit()
    logged = trainer.logger.destinations[0].data
    trainer.close()
    return model, {name: [value for _, value in values] for name, values in logged.items() if name.startswith("data/")}


def hooks_of(model):
    return sum(len(block._forward_hooks) + len(block._forward_pre_hooks) for block in model.model.model.layers)


def test_steps_follow_the_schedule_and_evaluation_sees_every_token():
    model, logged = fit([TokenDropping(RAMP)], eval_dataloader=loader(), eval_interval="1ba")
    assert [length for training, length in model.lengths if training] == [6, 6, 10, 10, 14, 14, 20, 20]
    assert {length for training, length in model.lengths if not training} == {20}
    totals = torch.tensor([4 * (2 * 20 + 2 * kept) for kept in KEPT]).cumsum(0).tolist()
    assert logged == {"data/kept_tokens": KEPT, "data/layer_tokens": totals}
    assert hooks_of(model) == 0


def test_it_trains_as_a_plain_loop_does():
    plain, dropper = Language(), TokenDropper(RAMP, seed=5)
    optimizer = adamw(plain)
    dropper.attach(plain, torch.device("cpu"))
    for step, batch in zip(range(1, 5), loader(), strict=False):
        for half in batch.chunk(2):
            dropper.begin_micro_batch(step)
            (plain(half) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    model, _ = fit([TokenDropping(RAMP, seed=5)])
    assert_close(model.state_dict(), plain.state_dict())


def test_resuming_on_two_ranks_equals_not_stopping(tmp_path):
    def check():
        whole, logged = fit([TokenDropping(RAMP)], save_folder=str(tmp_path), save_interval="2ba")
        resumed, later = fit([TokenDropping(RAMP)], load_path=str(tmp_path / "ep0-ba2-rank0.pt"))
        assert_close(resumed.state_dict(), whole.state_dict())
        assert later == {name: values[2:] for name, values in logged.items()}
        return logged["data/layer_tokens"][-1]

    assert on_ranks(2, check) == [2 * 4 * (8 * 20 + 2 * sum(KEPT))] * 2


def test_a_new_trainer_counts_anew():
    algorithm = TokenDropping(RAMP)
    assert fit([algorithm])[1] == fit([algorithm])[1]


def test_a_failed_fit_neither_leaves_hooks_nor_takes_the_next_ones():
    model, algorithm = Language(), TokenDropping(RAMP)
    failing = model.register_forward_hook(lambda *_: {}["stop"])
    for closes in True, False:
        failed = make_trainer(model, [algorithm])
        with pytest.raises(KeyError, match="stop"):
            failed.fit()
        if closes:
            failed.close()
            assert hooks_of(model) == 0
    failing.remove()
    model.register_forward_hook(lambda *_: failed.close())
    make_trainer(model, [algorithm]).fit()
    assert_close(model.state_dict(), fit([TokenDropping(RAMP)])[0].state_dict())


def test_a_mixture_of_experts_with_a_mask_gets_its_balancing_loss():
    class Mixture(Routed, ComposerModel):
        def loss(self, outputs, batch):
            return outputs

    model, loader = Mixture(num_hidden_layers=4), DataLoader(torch.cat([tokens(seed) for seed in range(4)]), 3)
    trainer = make_trainer(
        model, [TokenDropping(lambda step: 6)], train_dataloader=loader, device_train_microbatch_size=3
    )
    trainer.fit()
    trainer.close()
    assert model.checked == 4
