"""`Packing` trains to the result of the same samples in a row each, or says at the first step why it can't."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from support.fitting import assert_close, speed, stage_3
from support.live_ranks import on_live_ranks
from support.packing import (
    SAMPLES,
    Learner,
    OwnModel,
    assert_matches_padded,
    bare,
    by_ops,
    fit_packed,
    llama,
    logits,
    on_pairs,
    own_loss,
    pairs,
    shifts_inputs,
    with_labels,
)
from support.tiny_models import tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForMaskedLM

from speed_strategy.data.packing.transformers_models import PackedMask, keep_samples_apart
from speed_strategy.lightning import TokenDropping
from speed_strategy.ops.products import attention_kernel

slow = partial(pytest.param, marks=pytest.mark.slow)
CRITERION = nn.CrossEntropyLoss(ignore_index=0)


def tokens_as_labels(model, ids):
    return model(ids, labels=ids).loss


def shifts_logits(model, ids):
    return CRITERION(logits(model, ids)[:, :-1].mT, ids[:, 1:])


def by_mask(model, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    chosen = model(ids, mask).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    return -(chosen * mask[:, 1:]).sum() / mask[:, 1:].sum()


PADDED = own_loss, with_labels
STEPS = {
    "labels": PADDED,
    "left padding": (own_loss, partial(with_labels, side="left")),
    "tokens as labels": (tokens_as_labels, bare),
    "left padding and no mask": (tokens_as_labels, partial(bare, side="left")),
    "shifted inputs": (shifts_inputs, bare),
    "shifted logits": (shifts_logits, bare),
    "pairs": (on_pairs, pairs),
    "a mask": (by_mask, with_labels),
}


@pytest.mark.parametrize("step", STEPS)
def test_every_way_to_write_the_loss_counts_what_it_would_alone(step):
    assert_matches_padded(llama(), *STEPS[step], oracle=PADDED)
    assert not isinstance(F.cross_entropy, partial)


@pytest.mark.parametrize(
    ("strategy", "step"),
    [
        (lambda: "ddp", "labels"),
        slow(speed, "shifted logits"),
        (stage_3, "labels"),
        slow(partial(speed, "speed_stage_2"), "pairs"),
        slow(partial(speed, "speed_stage_1"), "a mask"),
        slow(partial(stage_3, activation_checkpointing=True), "shifted inputs"),
    ],
)
def test_two_ranks_match_padded_batches(strategy, step):
    on_live_ranks(2, lambda: assert_matches_padded(llama(), *STEPS[step], strategy()) and None)


@pytest.mark.parametrize("step", ["labels", slow("shifted inputs")])
def test_split_sequences_match_padded_batches(step):
    on_live_ranks(2, lambda: assert_matches_padded(llama(), *STEPS[step], speed(sequence_parallel=2)) and None)


def test_a_model_that_leaks_is_refused_on_every_rank_at_stage_3():
    def run():
        with pytest.raises(ValueError, match=r"mixes tokens.*TokenBudget"):
            fit_packed(Learner(tiny_model("lfm2").train(), own_loss), with_labels, stage_3())

    on_live_ranks(2, run)


def test_attention_gets_ranges_and_no_mask(monkeypatch):
    calls, run = [], attention_kernel._run
    monkeypatch.setattr(attention_kernel, "_run", lambda *args: calls.append(args[1][3:5]) or run(*args))
    monkeypatch.setattr(PackedMask, "dense", None)
    fit_packed(Learner(tiny_model("mistral", sliding_window=5).train(), own_loss), with_labels, max_steps=1)
    if not calls:
        pytest.skip("this CPU has no attention kernel")
    assert [(mask, ranges.shape) for mask, ranges in calls[-4:]] == [(None, (2, 1, 32, 2))] * 4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gemma3_text", {"sliding_window": 5}),
        ("llama4_text", {"attention_chunk_size": 5}),
        slow("gpt_oss", {"sliding_window": 5}),
        slow("mixtral", {"output_router_logits": True}),
        slow("opt", {}),
        slow("falcon", {}),
    ],
)
def test_families_match_padded_batches(family, options):
    assert_matches_padded(tiny_model(family, **options).train(), *PADDED)


@pytest.mark.parametrize("family", ["roberta", slow("bert"), slow("modernbert")])
def test_an_encoder_keeps_the_label_of_each_first_token(family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = AutoConfig.for_model(family, vocab_size=384, pad_token_id=0, local_attention=6, **sizes, **dropouts)
    assert_matches_padded(AutoModelForMaskedLM.from_config(config), *PADDED)


def test_lora_with_tokens_as_labels():
    model = get_peft_model(llama(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    assert_matches_padded(model, tokens_as_labels, bare, oracle=PADDED)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_blocks_keep_samples_apart(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_padded(model, *PADDED)


class Recomputed(OwnModel):
    def forward(self, ids):
        return checkpoint(super().forward, ids, use_reentrant=False)


@pytest.mark.parametrize("make", [OwnModel, Recomputed, partial(OwnModel, by_ops)], ids=["sdpa", "recomputed", "ops"])
def test_a_model_of_ones_own_matches_padded_batches(make):
    assert_matches_padded(make(), shifts_inputs, bare, speed())
    assert not isinstance(F.scaled_dot_product_attention, partial)


@pytest.mark.parametrize(
    ("make", "step"), [(OwnModel, "shifted inputs"), slow(llama, "labels"), slow(llama, "shifted logits")]
)
def test_a_compiled_step_follows_each_batch_with_one_graph(make, step):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    loss, collate = STEPS[step]
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    assert_matches_padded(make(), compiled, collate, oracle=STEPS[step], max_steps=5)
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_compiled_model_matches_padded_batches_at_stage_3():
    class Compiled(Learner):
        def configure_model(self):
            self.model.compile(backend="aot_eager")

    on_live_ranks(2, lambda: assert_matches_padded(llama(), *PADDED, stage_3(), task=Compiled) and None)


class Manual(Learner):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def test_the_probe_makes_no_update_under_manual_optimization():
    assert_matches_padded(llama(), *PADDED, task=Manual)


def test_the_probe_leaves_random_numbers_buffers_and_counters_as_they_were():
    class Counting(Learner):
        calls = 0

        def on_train_start(self):
            self.register_buffer("total", torch.zeros(()))
            self.draws = [torch.get_rng_state()]

        def training_step(self, batch):
            self.calls += 1
            self.total += 1
            self.draws.append(torch.get_rng_state())
            torch.rand(1)
            return super().training_step(batch)

    task = fit_packed(Counting(llama(), own_loss), with_labels, max_steps=1)
    assert (task.calls, task.total, len(task.losses), len(task.draws)) == (1, 1, 1, 2)
    assert all(module.training and not module._forward_pre_hooks for module in task.modules())
    assert task.draws[0].equal(task.draws[1])


def test_the_probe_leaves_no_second_recorder_of_hidden_states():
    def loss(model, batch):
        output = model(**batch, output_hidden_states=True)
        assert len(output.hidden_states) == 3
        return output.loss

    assert len(fit_packed(Learner(llama(), loss), with_labels).losses) == 3


def test_validation_batches_of_the_same_shape_are_left_alone():
    ids = torch.cat(SAMPLES)[:64].view(2, 32)

    class Validating(Learner):
        def validation_step(self, batch):
            self.validated = shifts_inputs(self.model, batch)

    task, loader = Validating(OwnModel(), shifts_inputs), DataLoader(ids, batch_size=2)
    fit_packed(task, bare, validation=loader, val_check_interval=3)
    assert_close(task.validated, shifts_inputs(task.model, ids))


def test_token_dropping_keeps_samples_apart():
    class Differentiating(Learner):
        def training_step(self, batch):
            embeddings = self.model.get_input_embeddings()(batch["input_ids"])
            output = self.model(inputs_embeds=embeddings, labels=batch["labels"])
            if torch.is_grad_enabled():
                own = self.trainer.callbacks[0].segments == 1
                (grad,) = torch.autograd.grad(output.logits[own].sum(), embeddings, retain_graph=True)
                self.losses.append(grad.any(2).equal(own))
            return output.loss

    task = Differentiating(llama(num_hidden_layers=3), None)
    assert (
        fit_packed(task, with_labels, callbacks=[TokenDropping({"values": [12, 31], "until": [1]})]).losses
        == [True] * 3
    )
    with pytest.raises(ValueError, match="Remove TokenDropping"):
        fit_packed(Learner(OwnModel(), shifts_inputs), bare, callbacks=[TokenDropping(lambda _: 12)])


def by_hand(query, key, value):
    return (query @ key.mT).tril() @ value


def zero_output():
    model = OwnModel(by_hand)
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)
    return model


def along_the_row(ids):
    return torch.arange(ids.shape[1])


def zero_positions():
    model = OwnModel(positions=along_the_row)
    nn.init.zeros_(model.places.weight)
    return model


LEAKS = {
    "attention by hand": partial(OwnModel, by_hand),
    "behind zero weights": zero_output,
    "positions along the row": partial(OwnModel, positions=along_the_row),
    "positions that start at zero": zero_positions,
    **{family: partial(tiny_model, family) for family in ("mamba", "lfm2", "qwen3_next", "bart")},
}


@pytest.mark.parametrize("precision", ["32-true", slow("bf16-mixed"), slow("bf16-true")])
@pytest.mark.parametrize("leak", LEAKS)
def test_a_model_that_leaks_is_refused_before_the_first_update(leak, precision):
    task = Learner(LEAKS[leak]().train(), shifts_logits)
    with pytest.raises(ValueError, match=r"not the same for a sample in a packed row.*TokenBudget"):
        fit_packed(task, bare, precision=precision)
    assert task.losses == []


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_16_bits_hide_no_wrong_target_and_show_no_leak(precision):
    task = fit_packed(
        Learner(llama(num_hidden_layers=6), own_loss), with_labels, speed(), precision=precision, max_steps=1
    )
    assert task.losses == pytest.approx(
        [own_loss(llama(num_hidden_layers=6), with_labels([SAMPLES[n] for n in task.ids[0]])).item()], abs=0.02
    )


def test_a_compiled_layer_that_hides_its_attention_is_refused():
    model = OwnModel()
    model.blocks = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    model.compile(backend="eager")
    with pytest.raises(Exception, match=r"doesn't look into nn\.MultiheadAttention"):
        fit_packed(Learner(model, shifts_logits), bare)


def test_a_mean_over_rows_is_refused():
    def by_row(model, batch):
        losses = F.cross_entropy(logits(model, batch[0]).mT, batch[1], reduction="none")
        return (losses.sum(1) / (batch[1] >= 0).sum(1)).mean()

    with pytest.raises(ValueError, match=r"over tokens, and not over rows.*TokenBudget"):
        fit_packed(Learner(llama(), by_row), pairs)


def test_positions_that_rescale_with_the_batch_are_refused():
    model = llama(max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="Lower that to 16"):
        fit_packed(Learner(model, own_loss), with_labels)


@pytest.mark.parametrize(("family", "options"), [("bloom", {}), ("mpt", {}), ("falcon", {"alibi": True})])
def test_a_bias_that_grows_along_the_row_is_refused(family, options):
    with pytest.raises(ValueError, match=r"ALiBi.*TokenBudget"):
        fit_packed(Learner(tiny_model(family, **options), own_loss), with_labels)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_restarting_positions_keep_samples_apart_in_a_model_and_its_copy(attention):
    model, samples = llama(attn_implementation=attention), SAMPLES[:3]
    alone = torch.cat([model(sample[None]).logits for sample in samples], 1)
    keep_samples_apart(model)
    positions = torch.cat([torch.arange(len(sample)) for sample in samples])[None]
    assert_close(copy.deepcopy(model)(torch.cat(samples)[None], position_ids=positions).logits, alone)
