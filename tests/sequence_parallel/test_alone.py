"""What one rank of a group does without the others gives the right result or an error, and never hangs."""

import time

import pytest
import torch
import torch.distributed as dist
from support.fitting import assert_close, fit, speed
from support.live_ranks import on_live_ranks
from support.ranks import on_ranks, outcomes_on_ranks, rank
from support.splitting import (
    LENGTH,
    ROWS,
    STAGES,
    Causal,
    assert_matches_one_device,
    counting_exchanges,
    examples,
    fit_in_order,
    own_loss,
    tiny,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from speed_strategy.zero.comm import sequence_group
from speed_strategy.zero.comm.sequence_group import Pass

PROMPT = torch.arange(3, 12)[None]


@torch.no_grad()
def looks(model):
    return model(PROMPT).logits.clone(), model.generate(PROMPT, max_new_tokens=3, do_sample=False)


@pytest.mark.parametrize("others", ["go on", "are in the next pass", "are in a barrier"])
def test_first_rank_runs_the_model_alone(others):
    class Looks(Causal):
        def look(self):
            if rank() == 0 and self.global_step == 0:
                assert_close(looks(self.model), looks(tiny()))

        def on_train_batch_start(self, *_):
            if others == "are in a barrier":
                self.look()
                dist.barrier()

        def on_train_start(self):
            if others == "go on":
                self.look()

        def training_step(self, batch):
            if others == "are in the next pass":
                self.look()
            return super().training_step(batch)

    def train():
        # Only a barrier of the user's gives no sign.
        sequence_group._PATIENCE[Pass.WITHOUT_GRADIENTS] = 0.2 if others == "are in a barrier" else 1000
        assert_matches_one_device(2, task=Looks, **STAGES[3])

    on_live_ranks(2, train)


def test_validation_is_split_though_a_rank_is_late():
    class Validates(Causal):
        def val_dataloader(self):
            return DataLoader(examples(ROWS), ROWS)

        def validation_step(self, batch):
            time.sleep(0.3 * rank())
            with counting_exchanges() as exchanges:
                output = self.model(**batch)
            assert exchanges
            assert_close(output.loss, own_loss(tiny(), batch))
            with pytest.raises(AttributeError, match="kept no keys or values"):
                output[2].get_seq_length()

    def train():
        sequence_group._PATIENCE[Pass.WITHOUT_GRADIENTS] = 60
        fit_in_order(Validates(), speed(sequence_parallel=2), max_steps=1)

    on_live_ranks(2, train)


def test_data_that_is_divided_by_rank_is_refused():
    class Divides(Causal):
        def train_dataloader(self):
            return DataLoader(data := examples(8), ROWS, sampler=DistributedSampler(data))

    def train():
        with pytest.raises(RuntimeError, match=r"different inputs.*DistributedSampler\(data, world_size // 2"):
            fit(Divides(), speed(sequence_parallel=2))

    on_live_ranks(2, train)


@pytest.mark.parametrize("by_layer", [False, True])
def test_masks_that_differ_between_the_ranks_are_refused(by_layer):
    def loss(model, batch):
        places = torch.arange(LENGTH)
        mask = ((places[:, None] >= places) | (places < 12 + rank())).expand(ROWS, 1, -1, -1)
        return own_loss(model, batch | {"attention_mask": {"full_attention": mask} if by_layer else mask})

    def train():
        with pytest.raises(RuntimeError, match="different inputs"):
            fit(Causal(lambda: tiny("qwen3"), loss), speed(sequence_parallel=2), max_steps=1)

    on_live_ranks(2, train)


def test_batch_that_one_rank_skips_is_an_error():
    def train():
        sequence_group._LONG = 0.1
        task = Causal(loss=lambda model, batch: [own_loss(model, batch), None][rank()])
        fit_in_order(task, speed(sequence_parallel=2))

    (_, first), (ok, _) = outcomes_on_ranks(2, train, timeout=50)
    assert "only some of them run backward" in first and not ok


class Expert(nn.Module):
    """None of the second rank's tokens go to it."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.ones(32))

    def forward(self, hidden):
        return self.inner(hidden * self.weight if rank() == 0 else hidden)


def test_weights_that_one_rank_does_not_use_hold_up_no_exchange():
    def train(bucket_size):
        sequence_group._LONG = 0.1
        task = Causal()
        last = task.model.model.layers[-1]
        last.mlp = Expert(last.mlp)
        return fit_in_order(task, speed(sequence_parallel=2, bucket_size=bucket_size), max_steps=2).state_dict()

    # One bucket is sent only after the last exchange.
    on_ranks(2, lambda: assert_close(train(500), train(10**6)), timeout=50)
