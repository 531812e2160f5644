"""Token dropping on whole models, against blocks that see every token but may attend only to the kept ones."""

import copy
import inspect
import pickle
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from support.families import assert_close, build, gradients, padded_batch, train_once
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from speed_strategy import fuse
from speed_strategy.config import SpeedConfig
from speed_strategy.data.token_dropping import TokenDropper, find_stack
from speed_strategy.fusion import sizes
from speed_strategy.zero.activation_checkpointing import recompute

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "bert", "gemma2", "phi3", "cohere", "granite", "gpt_neox"]
# Windows shorter than the sequences, and no dropout, which would differ with the number of tokens.
OPTIONS = {
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6},
    "gpt2": {"resid_pdrop": 0, "attn_pdrop": 0},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}
KEPT = 9


@pytest.fixture(autouse=True)
def _seeded_on_one_thread(monkeypatch):
    monkeypatch.setattr(sizes, "WITHOUT_GRAD", 0)
    monkeypatch.setattr(sizes, "AGAINST_ONE_KERNEL", 0)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def deep(family="llama", **options):
    return build(family, num_hidden_layers=4, **OPTIONS.get(family, {}) | options)


def blocks_of(model):
    return list(find_stack(model, None).values())


def dropping(model, count=KEPT, step=1, **options):
    dropper = TokenDropper(lambda step: count, **options)
    dropper.attach(model, next(model.parameters()).device)
    dropper.begin_micro_batch(step)
    return dropper


def watch_changes(model):
    """For each block, which tokens its latest call changed."""
    changed = {}

    def watch(number, block):
        inputs = []
        block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True)
        block.register_forward_hook(lambda _, args, result: changed.update({number: (result != inputs[-1]).any(-1)}))

    for number, block in enumerate(blocks_of(model)):
        watch(number, block)
    return changed


def mask_instead(model, kept):
    """The oracle. `model` has eager attention, so its masks are additive."""

    def hide(number, block, args, kwargs):
        call = inspect.signature(block.forward).bind(*args, **kwargs)
        mask = call.arguments.get("attention_mask")
        mask = torch.zeros(1, 1, 1, kept[number].shape[1]) if mask is None else mask
        visible = F.pad(kept[number], (mask.shape[-1] - kept[number].shape[1], 0), value=True)
        mask = torch.where(visible[:, None, None], mask, torch.finfo(mask.dtype).min)
        if "attention_mask" in kwargs:
            return args, kwargs | {"attention_mask": mask}
        call.arguments["attention_mask"] = mask
        return call.args[: len(args)], kwargs

    def pass_by(number, block, args, result):
        return torch.where(kept[number][..., None], result, args[0])

    for number, block in enumerate(blocks_of(model)):
        block.register_forward_pre_hook(partial(hide, number), with_kwargs=True)
        block.register_forward_hook(partial(pass_by, number))


def batch_with(padding):
    batch = padded_batch()
    tokens = batch["input_ids"]
    if padding == "right":
        return batch
    if padding == "left":
        batch = {key: value.flip(1) for key, value in batch.items()}
        # The first real token would be predicted from padding.
        batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
        return batch
    if padding == "packed":
        positions = torch.cat([torch.arange(8), torch.arange(12)]).expand(3, -1)
        return {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False}
    return {"input_ids": tokens, "labels": tokens}


def on_real_tokens(result, batch):
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))[:, -result["logits"].shape[1] :]
    return result | {"logits": result["logits"][real.bool()]}


def assert_matches_masking(model, batch, fused=False, make_batch=copy.deepcopy):
    oracle = copy.deepcopy(model)
    oracle.set_attn_implementation("eager")
    if fused:
        assert fuse(model).fused
    changed = watch_changes(model)
    dropping(model)
    actual = train_once(model, make_batch(batch))
    assert [changed[number].sum(1).tolist() for number in range(4)] == [[20] * 3, [KEPT] * 3, [KEPT] * 3, [20] * 3]
    mask_instead(oracle, changed)
    assert_close(on_real_tokens(actual, batch), on_real_tokens(train_once(oracle, make_batch(batch)), batch))


@pytest.mark.parametrize("family", FAMILIES)
# The default is SDPA, in the families that have it.
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("padding", ["none", "right", "left"])
def test_positions_rotary_tables_and_masks_follow_the_kept_tokens(family, attention, padding):
    assert_matches_masking(deep(family, attn_implementation=attention), batch_with(padding))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_drops_the_same(family):
    assert_matches_masking(deep(family), batch_with("right"), fused=True)


def test_packed_documents_stay_apart():
    assert_matches_masking(deep(), batch_with("packed"))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_cross_attention_sees_the_whole_encoder(family):
    # As long as the decoder's sequence, so that shapes can't tell them apart.
    encoder = {"encoder_hidden_states": torch.randn(3, 20, 32), "encoder_attention_mask": torch.rand(3, 20) < 0.7}
    options = {"is_decoder": True} if family == "bert" else {}
    model = deep(family, add_cross_attention=True, **options)
    assert_matches_masking(model, batch_with("right") | encoder)


def test_a_cached_prefix_stays_visible():
    model, batch = deep(), batch_with("right")
    with torch.no_grad():
        cache = model(torch.randint(3, 60, (3, 5)), use_cache=True).past_key_values
    batch |= {"past_key_values": cache, "attention_mask": F.pad(batch["attention_mask"], (5, 0), value=1)}
    assert_matches_masking(model, batch)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_padding_takes_only_the_places_that_real_tokens_leave(attention, family):
    model, batch = deep(family, attn_implementation=attention), padded_batch()
    changed = watch_changes(model)
    dropping(model)
    model(**batch)
    assert (changed[1] & batch["attention_mask"].bool()).sum(1).tolist() == [KEPT, KEPT, 7]


def test_choices_are_uniform_and_differ_by_row_block_micro_batch_step_and_seed():
    model, tokens = deep(), torch.randint(3, 60, (200, 20))
    changed, seen = watch_changes(model), []

    def choose():
        model(tokens)
        seen.extend([changed[1], changed[2]])

    dropper = dropping(model)
    choose()
    for step in 1, 2:
        dropper.begin_micro_batch(step)
        choose()
    dropping(model, seed=1)
    choose()
    rows = torch.cat(seen)
    # There are 167,960 ways to choose, so about 8 of these 1,600 rows repeat by chance.
    assert len(rows.unique(dim=0)) > 1570
    assert (rows.float().mean(0) - KEPT / 20).abs().max() < 0.05
    dropping(model)
    choose()
    assert torch.equal(seen[-2], seen[0])


def checkpoint_each(model, reentrant):
    """As code of the user's own does it, with the hooks inside."""
    for block in blocks_of(model):
        call = block._call_impl
        block._compiled_call_impl = lambda *args, call=call, **kwargs: checkpoint(
            partial(call, **kwargs), *args, use_reentrant=reentrant
        )


def wrap_each(model):
    name, _, attribute = next(iter(find_stack(model, None))).rpartition(".")[0].rpartition(".")
    setattr(model.get_submodule(name), attribute, nn.ModuleList(map(checkpoint_wrapper, blocks_of(model))))


CHECKPOINTING = {
    "own": lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
    "own, reentrant": lambda model: model.gradient_checkpointing_enable({"use_reentrant": True}),
    "option": lambda model: recompute(model, SpeedConfig(activation_checkpointing=True)),
    "around": partial(checkpoint_each, reentrant=False),
    "around, reentrant": partial(checkpoint_each, reentrant=True),
    "wrapper": wrap_each,
}


@pytest.mark.parametrize("how", CHECKPOINTING)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_recomputation_keeps_the_same_tokens_and_is_not_counted(how, family):
    """With dropout, and two passes of different lengths before one backward."""
    plain = build(family, num_hidden_layers=4, use_cache=False)
    recomputed, batches, results = copy.deepcopy(plain), [padded_batch(), padded_batch(14)], []
    CHECKPOINTING[how](recomputed)
    for model in plain, recomputed:
        dropper = dropping(model)
        torch.manual_seed(1)
        sum(model(**batch).loss for batch in batches).backward()
        assert dropper.end_step()["data/layer_tokens"] == 3 * (2 * 20 + 2 * 14 + 4 * KEPT)
        results.append(list(gradients(model).values()))
    assert_close(*results)


@pytest.mark.parametrize("how", ["option", "around, reentrant", "own", None])
def test_backward_after_the_next_batch_is_right_or_refused(how):
    model, batch = deep(use_cache=False), padded_batch()
    plain = copy.deepcopy(model)
    dropping(plain)
    expected = train_once(plain, batch)["gradients"]
    if how:
        CHECKPOINTING[how](model)
    dropper = dropping(model)
    loss = model(**batch).loss
    dropper.begin_micro_batch(2)
    try:
        loss.backward()
    except RuntimeError as error:
        assert how and "recomputed for an earlier batch" in str(error)
    else:
        assert_close(gradients(model), expected)


def test_evaluation_generation_copies_and_long_enough_counts_drop_nothing():
    model, batch = deep(), padded_batch()
    keys, expected = list(model.state_dict()), model(**batch).logits
    generate = partial(model.generate, batch["input_ids"], max_new_tokens=3, do_sample=False)
    text = generate()
    dropper = dropping(model)
    assert not torch.allclose(model(**batch).logits, expected)
    assert list(model.state_dict()) == keys
    assert torch.equal(generate(), text)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(model(**batch).logits, expected)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(**batch).logits, expected)
    assert torch.equal(model.eval()(**batch).logits, expected)
    dropper.pause()
    assert torch.equal(model.train()(**batch).logits, expected)
    dropper = dropping(model, count=20)
    assert torch.equal(model(**batch).logits, expected)
    dropper.detach()
    assert not any(block._forward_hooks or block._forward_pre_hooks for block in blocks_of(model))


def test_hidden_states_are_whole_and_unread_keywords_pass():
    model, batch = deep(), padded_batch()
    model(**batch, output_hidden_states=True)
    dropping(model)
    states = model(**batch, shift_labels=batch["labels"], output_hidden_states=True).hidden_states
    assert [state.shape for state in states] == [(3, 20, 32)] * 5


def test_lora_and_autocast():
    model = peft.get_peft_model(deep(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    batch = padded_batch()
    dropping(model)
    expected = model(**batch).loss
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert all(param.grad.abs().sum() > 0 for param in model.parameters() if param.requires_grad)


@pytest.mark.parametrize("part", ["model", "blocks"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_compiled_model_follows_the_schedule(part, has_run):
    """Code that was compiled without the hooks, earlier or for the first block, must not serve the others."""
    model, batch = deep(use_cache=False), batch_with("none")
    compiled = copy.deepcopy(model)
    for module in [compiled] if part == "model" else blocks_of(compiled):
        module.compile(backend="eager")
    if has_run:
        compiled(**batch)
    droppers = [TokenDropper({"values": [5, 9, 20], "until": [1, 2]}) for _ in range(2)]
    for dropper, own in zip(droppers, (model, compiled), strict=True):
        dropper.attach(own, torch.device("cpu"))
    for step in 1, 2, 3:
        for dropper in droppers:
            dropper.begin_micro_batch(step)
        assert_close(compiled(**batch).loss, model(**batch).loss)
    for dropper in reversed(droppers):
        dropper.detach()
    torch.compiler.reset()


def test_blocks_that_share_a_compiled_caller_drop_tokens():
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        model, x, table = Own(), torch.randn(3, 20, 4), torch.randn(20, 4)
        call = torch.compile(lambda block: block(x, table)[0], backend="eager")
        dropper = dropping(model, layouts={"table": "t."})
        assert [(call(block) != x).any(-1).sum().item() // 3 for block in model.stack] == [20, KEPT, 20]
        dropper.detach()
        assert torch._dynamo.config.skip_nnmodule_hook_guards
    torch.compiler.reset()


class Block(nn.Module):
    """Adds to each token what it was given for that token, so a wrong table or mask shows in the sum."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, table, bias=None):
        diagonal = 0 if bias is None else bias.diagonal(dim1=-2, dim2=-1)[..., None]
        return x + table[..., : x.shape[1], :] + diagonal, "extra"


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


@pytest.mark.parametrize(("table", "layout"), [((30, 4), "t."), ((3, 20, 4), "bt."), ((1, 20, 4), "bt.")])
def test_layouts_describe_the_arguments_of_other_models(table, layout):
    model, x, table, bias = Own(), torch.randn(3, 20, 4), torch.randn(table), torch.randn(3, 20, 20)
    whole, _ = model.stack[1](x, table, bias)
    dropping(model, layouts={"table": layout, "bias": "btt"})
    result, extra = model.stack[1](x, table, bias=bias)
    kept = (result != x).any(-1)
    assert kept.sum(1).tolist() == [KEPT] * 3 and extra == "extra"
    assert torch.equal(result, torch.where(kept[..., None], whole, x))
    assert torch.equal(kept[0], kept[1]) == ("b" not in layout)


def test_torchs_own_encoder_with_sequences_first():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0), 3, enable_nested_tensor=False)
    x, causal = torch.randn(20, 3, 8), nn.Transformer.generate_square_subsequent_mask(20)
    with pytest.raises(ValueError, match="takes the tokens first"):
        dropping(model)
    plain = copy.deepcopy(model.layers[1])
    dropping(model, layouts={"src": "tb.", "src_mask": "tt"})
    result = model.layers[1](x, src_mask=causal)
    kept = (result != x).any(-1)[:, 0]
    assert kept.sum() == KEPT
    assert_close(result[kept], plain(x[kept], src_mask=causal[:KEPT, :KEPT]))


def test_layers_and_blocks_choose_where_tokens_drop():
    pair = nn.ModuleDict({"student": deep(), "teacher": deep()})
    with pytest.raises(ValueError, match=r"several stacks of blocks: student.model.layers, teacher.model.layers"):
        dropping(pair)
    changed = watch_changes(pair.student)
    for options in {"blocks": "student.model.layers"}, {}:
        dropping(pair, layers=[0, -1], **options)
        pair.student(**padded_batch())
        assert [int(changed[number][0].sum()) for number in range(4)] == [KEPT, 20, 20, KEPT]
        pair.teacher.requires_grad_(False)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, "no repeated blocks"),
        (lambda: build("llama"), {}, r"has only 2. Say which drop tokens, as in layers=\[0\]"),
        (deep, {"layers": [4]}, "layers has 4, but the model has 4 blocks"),
        (deep, {"layers": []}, "list of block numbers"),
        (deep, {"layers": "12"}, "list of block numbers"),
        (deep, {"blocks": "model.layer"}, "Did you mean 'model.layers'"),
        (deep, {"blocks": 3}, "must be a name"),
        (deep, {"count": 0.5}, "gives 0.5 at step 1"),
        (deep, {"seed": -1}, "seed must be at least 0"),
        (deep, {"layouts": {"mask": "bs"}}, "The layout of mask is 'bs'"),
        (lambda: deep(attn_implementation="flex_attention"), {}, "masks of flex_attention"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dropping(model(), **options)


@pytest.mark.parametrize(
    ("x", "table", "layouts", "message"),
    [
        ((3, 20, 4), (20, 4), None, r"whether table of stack.1.*layouts=\{'table': 't.'\}"),
        ((3, 20, 4), (20, 4), {"table": "bt."}, "knows table as 'bt.', but its shape is"),
        ((3, 20, 4), (20, 4), {"table": "bt"}, "for 3 sequences of 20 tokens"),
        ((20, 4), (20, 4), None, r"\(batch, tokens, width\) first"),
        ((3, 20, 1), (20, 4), {"table": "t."}, "can't pass stack.1 unchanged"),
    ],
)
def test_arguments_that_cannot_follow_are_named(x, table, layouts, message):
    model = Own()
    dropping(model, layouts=layouts)
    with pytest.raises(ValueError, match=message):
        model.stack[1](torch.randn(x), torch.randn(table))


def test_no_value_is_read_on_the_host(monkeypatch):
    """Meta tensors have no values, so whatever would wait for a GPU raises here."""
    generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    model = deep().to("meta")
    dropper = dropping(model)
    hidden, table = torch.empty(3, 20, 32, device="meta", requires_grad=True), torch.empty(1, 20, 8, device="meta")
    mask, positions = torch.empty(3, 1, 20, 20, device="meta"), torch.arange(20, device="meta")[None]
    block = model.model.layers[1]
    block(hidden, attention_mask=mask, position_embeddings=(table, table), position_ids=positions).sum().backward()
    assert hidden.grad.shape == hidden.shape
    assert all(value.is_meta for value in dropper.end_step().values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_not_waited_for():
    model = deep(attn_implementation="eager", use_cache=False).cuda()
    batch = {key: value.cuda() for key, value in padded_batch().items()}
    block, calls = model.model.layers[1], []
    handle = block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model(**batch)
    handle.remove()
    (hidden,), keywords = calls[0]
    dropper = dropping(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = block(hidden.detach().requires_grad_(), **keywords)
        result.sum().backward()
        dropper.end_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result != hidden).any(-1).sum(1).tolist() == [KEPT] * 3
