"""Steps and collate functions as users write them, and a fit with `Packing` beside the same samples in a row each."""

import copy

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from speed_strategy.data import documents_of, positions_of
from speed_strategy.lightning import Packing
from speed_strategy.ops import attention
from support.families import VOCABULARY, build
from support.fitting import assert_close, make_trainer

ROW = 32
_random = torch.Generator().manual_seed(0)
SAMPLES = [torch.randint(3, VOCABULARY, (2 + number * 7 % 19,), generator=_random) for number in range(48)]
LENGTHS = {"seqlen": [len(sample) for sample in SAMPLES]}


def bare(samples, side="right"):
    return pad_sequence(samples, batch_first=True, padding_side=side)


def with_labels(samples, side="right"):
    ids = bare(samples, side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def pairs(samples, side="right"):
    ids = bare(samples, side)
    return ids[:, :-1], ids.masked_fill(ids == 0, -100)[:, 1:]


def own_loss(model, batch):
    return model(**batch).loss


def logits(model, ids):
    return getattr(output := model(ids), "logits", output)


def shifts_inputs(model, ids):
    return F.cross_entropy(logits(model, ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)


def on_pairs(model, batch):
    return F.cross_entropy(logits(model, batch[0]).flatten(0, 1), batch[1].flatten())


def llama(**options):
    torch.manual_seed(0)
    return build("llama", **options)


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.norm, self.qkv, self.out = mix, nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, hidden):
        heads = self.qkv(self.norm(hidden)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return hidden + self.out(self.mix(*heads).transpose(1, 2).flatten(2))


def by_sdpa(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def by_ops(query, key, value):
    return attention(query, key, value, causal=True, documents=documents_of(query.transpose(1, 2)))


class OwnModel(nn.Module):
    def __init__(self, mix=by_sdpa, positions=positions_of):
        super().__init__()
        torch.manual_seed(0)
        self.count, self.tokens, self.places = positions, nn.Embedding(VOCABULARY, 16), nn.Embedding(ROW, 16)
        self.blocks, self.head = nn.Sequential(*(Block(mix) for _ in range(3))), nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.places(self.count(ids))))


class Learner(pl.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss, self.losses, self.ids, self.shapes = model, loss, [], [], []

    def training_step(self, batch):
        loss = self.loss(self.model, batch)
        self.losses.append(loss.item())
        self.log("loss", loss, batch_size=1)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        packing = next(each for each in self.trainer.callbacks if isinstance(each, Packing))
        self.ids.append(packing.feed.ids.tolist())
        self.shapes.append(tuple(packing.segments.shape))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def fit_packed(task, collate, strategy="auto", callbacks=(), validation=None, **options):
    trainer = make_trainer(
        strategy, callbacks=[Packing(LENGTHS, row_length=ROW), *callbacks], **{"max_steps": 3} | options
    )
    trainer.fit(task, DataLoader(SAMPLES, batch_size=2, collate_fn=collate), validation)
    return task


def trained_padded(model, loss, collate, ids_by_rank):
    """Plain torch on the same samples, with the mean of the ranks' gradients. Returns each rank's losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for ids in zip(*ids_by_rank, strict=True):
        each = torch.stack([loss(model, collate([SAMPLES[number] for number in own])) for own in ids])
        optimizer.zero_grad()
        each.mean().backward()
        optimizer.step()
        losses.append(each.detach())
    return torch.stack(losses).T.tolist()


def assert_matches_padded(model, loss, collate, *args, oracle=None, task=Learner, tolerance=1e-5, **options):
    """`oracle` is another loss and collate function for the padded batches."""
    plain = copy.deepcopy(model)
    task = fit_packed(task(model, loss), collate, *args, **options)
    ids = [task.ids] * task.trainer.world_size
    if len(ids) > 1:
        torch.distributed.all_gather_object(ids, task.ids)
    assert min(map(len, task.ids)) > 2
    assert set(task.shapes) == {(2, ROW)}
    losses = trained_padded(plain, *oracle or (loss, collate), ids)
    assert_close(task.losses, losses[task.global_rank], tolerance)
    assert_close({name: value.cpu() for name, value in model.state_dict().items()}, plain.state_dict(), tolerance)
    return task
