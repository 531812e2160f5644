"""With `sequence_parallel`, the same training step gives what it gives on one device."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from support import weaving
from support.cases import each_once, slow
from support.compiling import graphs_compiled
from support.families import VOCABULARY
from support.fitting import assert_close, fit, speed
from support.live_ranks import on_live_ranks
from support.splitting import (
    LENGTH,
    ROWS,
    STAGES,
    STEPS,
    Causal,
    assert_matches_one_device,
    counting_exchanges,
    examples,
    family,
    fit_in_order,
    on_one_device,
    optimizer_of,
    own_loss,
    tiny,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader
from transformers import AttentionInterface, BertModel, CLIPTextModel, Qwen3VLTextModel

from speed_strategy.lightning import Monitor, SequenceLengthWarmup


@each_once(layout=[(2, 2), (4, 4), (4, 2)], stage=STAGES)
def test_every_stage_matches(layout, stage):
    """With four ranks to a sequence, two share each key-value head."""
    ranks, size = layout
    on_live_ranks(ranks, lambda: assert_matches_one_device(size, **STAGES[stage]) and None)


def test_groups_may_be_larger_than_those_that_shard():
    on_live_ranks(4, lambda: assert_matches_one_device(4, **STAGES[3], shard_size=2) and None)


def with_lora():
    return peft.get_peft_model(tiny(), peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


def checkpointed(reentrant):
    (model := tiny()).gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def by_hand(model, batch):
    output = model(batch["input_ids"], output_hidden_states=True, return_dict=False, use_cache=False)
    entropy = F.cross_entropy(output[0][:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    return entropy + sum(states.diff(dim=1).square().mean() for states in output[1])


def packed(model, batch):
    positions = (torch.arange(LENGTH) % 15).expand(len(batch["labels"]), -1)
    return model(batch["input_ids"], position_ids=positions, labels=batch["labels"], use_cache=False).loss


def by_positions(module, query, key, value, mask, position_ids, **_):
    """Like FlashAttention, it gets no mask, and finds the packed sequences itself."""
    owners = (position_ids[0] == 0).cumsum(0)
    mask = (owners[:, None] == owners).tril()
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2), None


def without_masks():
    AttentionInterface.register("by_positions", by_positions)
    return tiny(attn_implementation="by_positions")


def wrapped():
    layers = (model := tiny()).model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    model.config.use_cache = False
    return model


def encoder(kind, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return kind(kind.config_class(vocab_size=VOCABULARY, **sizes, **options))


def pooled(model, batch):
    return (model(batch["input_ids"], attention_mask=batch["attention_mask"]).pooler_output - 1).square().mean()


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 24}
CASES = {
    "peft": {"make_model": with_lora, **STAGES[3]},
    "a loss of the user's": {"loss": by_hand},
    "packed": {"loss": packed},
    "packed, without a mask": {"make_model": without_masks, "loss": packed},
    "sinks, a window and balancing": {
        "make_model": family(
            "gpt_oss", **EXPERTS, sliding_window=5, output_router_logits=True, router_aux_loss_coef=1.0
        )
    },
    "learnt positions": {"make_model": family("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)},
    "rotary by the length": {"make_model": family("llama", **DYNAMIC)},
    "the first token pooled": {
        "make_model": partial(encoder, BertModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
        "loss": pooled,
    },
    "recomputed": {"activation_checkpointing": True, **STAGES[3]},
    "recomputed by transformers": {"make_model": partial(checkpointed, False)},
}
FURTHER = {
    "reentrant": {"make_model": partial(checkpointed, True)},
    "tiled and offloaded": {
        "activation_checkpointing": True,
        "offload_activations": True,
        "nvme_path": ".",
        "tile_mlps": 8,
    },
    "three key-value heads": {
        "make_model": family("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    },
    "capped": {"make_model": family("gemma2", attn_implementation="eager", sliding_window=5)},
    "wrapped blocks": {"make_model": wrapped},
    "the end token pooled": {"make_model": lambda: encoder(CLIPTextModel, eos_token_id=5).double(), "loss": pooled},
    "auto": {"stage": "auto"},
}


@pytest.mark.parametrize("case", [*CASES, *map(slow, FURTHER)])
def test_models_and_losses_match(case):
    on_live_ranks(2, lambda: assert_matches_one_device(2, **(CASES | FURTHER)[case]) and None)


@pytest.mark.parametrize(("part", "stage"), [("blocks", 2), slow("model", 2), slow("model", 3), slow("blocks", 3)])
def test_compiled_model_matches(part, stage):
    class Compiled(Causal):
        def on_fit_start(self):
            for module in [self.model] if part == "model" else self.model.model.layers:
                module.compile(backend="aot_eager")

    def train():
        torch.compiler.reset()
        before = graphs_compiled()
        assert_matches_one_device(2, task=Compiled, **STAGES[stage])
        return graphs_compiled() - before

    assert all(on_live_ranks(2, train))


def test_step_that_was_compiled_before_the_fit_is_split():
    class Compiled(Causal):
        def __init__(self, *args):
            super().__init__(*args)
            torch.compiler.reset()
            self.loss = torch.compile(self.loss, backend="eager")
            self.training_step(next(iter(self.train_dataloader())))

    on_live_ranks(2, lambda: assert_matches_one_device(2, task=Compiled, fuse=False) and None)


@pytest.mark.slow
def test_pass_with_image_features_between_the_blocks_runs_whole():
    def loss(model, batch):
        places = (torch.arange(LENGTH) % 9 == 0).expand(ROWS, -1)
        images = {"visual_pos_masks": places, "deepstack_visual_embeds": [torch.ones(int(places.sum()), 32)]}
        return model(batch["input_ids"], **images, use_cache=False).last_hidden_state[..., 0].mean()

    def train():
        make_model = partial(encoder, Qwen3VLTextModel, num_key_value_heads=2, head_dim=8)
        trained = fit_in_order(Causal(make_model, loss), speed(sequence_parallel=2))
        assert_close(trained.model.state_dict(), on_one_device(make_model, loss))

    on_live_ranks(2, train)


def test_fabric_matches():
    def train():
        fabric, model = weaving.launched(weaving.speed(sequence_parallel=2, **STAGES[3])), tiny()
        model, optimizer = fabric.setup(model, optimizer_of(model))
        with counting_exchanges() as exchanges:
            for batch in fabric.setup_dataloaders(DataLoader(examples(2 * ROWS * STEPS), ROWS)):
                optimizer.zero_grad()
                fabric.backward(own_loss(model, batch))
                optimizer.step()
        fabric.strategy.teardown()
        assert exchanges
        assert_close(model.module.state_dict(), on_one_device(groups=2))

    on_live_ranks(4, train)


def test_a_rank_saves_its_share_of_the_activations():
    def saved_bytes(size):
        storages = {}

        def loss(model, batch):
            ids, weights = batch["input_ids"].repeat(1, 8), {param.data_ptr() for param in model.parameters()}

            def note(tensor):
                if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                    storages[storage.data_ptr()] = storage.nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                return model(ids, labels=ids).loss

        make_model = family("llama", num_key_value_heads=4, num_hidden_layers=4, intermediate_size=128)
        fit_in_order(Causal(make_model, loss), speed(sequence_parallel=size), max_steps=1)
        return sum(storages.values())

    for whole, quarter in on_live_ranks(4, lambda: (saved_bytes(1), saved_bytes(4))):
        assert quarter < 0.3 * whole


def test_dropout_differs_between_ranks_and_passes_and_leaves_the_ranks_alike():
    def train():
        kept, draws = [], []

        def loss(model, batch):
            hook = model.transformer.h[0].mlp.register_forward_hook(lambda *args: kept.append(args[2][:, :18] != 0))
            with hook:
                output = model(**batch)
            draws.append(torch.rand(()).item())
            return output.loss

        fit_in_order(Causal(family("gpt2", resid_pdrop=0.5), loss), speed(sequence_parallel=2), max_steps=2)
        return kept, draws

    (kept, draws), (others, other_draws) = on_live_ranks(2, train)
    assert draws == other_draws
    assert not kept[0].equal(kept[1]) and not kept[0].equal(others[0])


def test_workers_of_a_group_augment_alike():
    class Augments(Causal):
        def train_dataloader(self):
            def collate(rows):
                return dict.fromkeys(("input_ids", "labels"), torch.randint(3, 60, (len(rows), LENGTH)))

            return DataLoader(range(8), ROWS, collate_fn=collate, num_workers=1, multiprocessing_context="fork")

    def train():
        seed_everything(0, workers=True)
        torch.multiprocessing.current_process().daemon = False
        with counting_exchanges() as exchanges:
            fit(Augments(), speed(sequence_parallel=2), max_steps=1)
        return len(exchanges)

    assert all(on_live_ranks(2, train))


def test_tokens_are_counted_once():
    def train():
        monitor = Monitor(peak_flops=1e12, count_tokens=lambda batch: batch["input_ids"].numel())
        warmup = SequenceLengthWarmup(schedule={"values": [10, 20], "until": [2]})
        fit_in_order(Causal(), speed(sequence_parallel=2), callbacks=[warmup, monitor])
        return monitor.latest.tokens

    assert on_live_ranks(4, train) == [2 * ROWS * (10 + 10 + 20 + 20)] * 4


def test_copies_and_the_trained_model_are_ordinary():
    class Copies(Causal):
        def on_train_start(self):
            self.__dict__["copies"] = copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))
            with counting_exchanges() as exchanges:
                losses = [own_loss(each, next(iter(self.train_dataloader()))) for each in self.copies]
            assert not exchanges and losses[0] == losses[1]

    def train():
        stock = AttentionInterface.get_interface
        model = assert_matches_one_device(2, task=Copies).model
        assert AttentionInterface.get_interface is stock and vars(model).keys() == vars(tiny()).keys()
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())

    on_live_ranks(2, train)
