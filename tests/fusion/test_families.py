"""Whole transformers models give the same results fused."""

import copy
import pydoc_data.topics

import pytest
import torch
import transformers
from support.cases import slow_except
from support.families import assert_close, build, gradients, padded_batch, train_once, twins

from speed_strategy import fuse
from speed_strategy.fusion import sizes

LLAMA = {"rms_norm": 5, "rotary": 2, "swiglu": 2, "linear_cross_entropy": 1}
NAMED = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"rms_norm": 9},
    "gpt2": {"layer_norm": 5, "bias_gelu": 2, "linear_cross_entropy": 1},
    "bert": {"layer_norm": 6, "bias_gelu": 3, "linear_cross_entropy": 1},
}
# These differ from Llama in a norm's weight, the gate, the rotation or what is done to the logits.
LOOKALIKES = {
    "gemma2": {"rms_norm": 9, "rotary": 2, "geglu": 2, "linear_cross_entropy": 1},
    "phi3": LLAMA,
    "cohere": {"layer_norm": 3, "rotary": 2, "swiglu": 2, "linear_cross_entropy": 1},
    "granite": LLAMA,  # By default it divides its logits by 1.
    "gpt_neox": {"layer_norm": 5, "rotary": 2, "bias_gelu": 2, "linear_cross_entropy": 1},
}


@pytest.mark.parametrize(("family", "expected_calls"), (NAMED | LOOKALIKES).items())
def test_loss_logits_gradients_and_random_stream_are_kept(family, expected_calls, calls):
    fused, plain, _ = twins(build(family))
    batch = padded_batch()
    assert_close(train_once(fused, batch), train_once(plain, batch))
    assert calls == expected_calls


@pytest.mark.parametrize("family", slow_except(NAMED, "llama", "qwen3", "gpt2", "bert"))
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed", "bf16-true"])
def test_sixteen_bit_gradients_are_as_near_to_fp32_as_torchs(family, precision):
    exact, batch = build(family).eval(), padded_batch()
    dtype = torch.float16 if "fp16" in precision else torch.bfloat16
    fused, plain, _ = twins(copy.deepcopy(exact).to(dtype if "true" in precision else torch.float32))
    train_once(exact, batch)
    errors, dtypes = [], []
    for model in (fused, plain):
        with torch.autocast("cpu", dtype, enabled="mixed" in precision):
            output = model(**batch)
        (output.loss * 64).backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(torch.cat([(ours.grad / 64 - true.grad).flatten() for ours, true in pairs]).norm())
        dtypes.append((output.loss.dtype, output.logits.dtype))
    assert errors[0] <= 1.25 * errors[1]
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("family", [name for name in NAMED if name != "bert"])
def test_greedy_generation_with_a_cache_is_kept(family, calls):
    fused, plain, _ = twins(build(family).eval())
    prompt = {name: tensor.flip(1) for name, tensor in padded_batch().items() if name != "labels"}
    with torch.inference_mode():
        texts = [model.generate(**prompt, do_sample=False, max_new_tokens=12) for model in (fused, plain)]
    assert torch.equal(*texts)
    assert calls.total() > 12


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_saves_nothing(mode, calls):
    fused, plain, _ = twins(build("llama").eval())
    batch, saved = padded_batch(), []
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        actual, expected = fused(**batch), plain(**batch)
    assert_close([actual.loss, actual.logits + 0], [expected.loss, expected.logits])
    assert (saved, actual.logits.requires_grad, calls) == ([], False, LLAMA)


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(family, reentrant):
    fused, plain, _ = twins(build(family))
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = padded_batch()
    assert_close(train_once(fused, batch), train_once(plain, batch))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_double_backward(family):
    fused, plain, _ = twins(build(family, attn_implementation="eager").eval())
    batch = padded_batch()
    for model in (fused, plain):
        first = torch.autograd.grad(model(**batch).loss, list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
    assert_close(gradients(fused), gradients(plain))


@pytest.mark.parametrize("fuse_first", [False, True])
def test_lora(fuse_first, calls):
    peft = pytest.importorskip("peft")
    model = build("llama")
    if fuse_first:
        fuse(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    plain, batch = copy.deepcopy(model), padded_batch()
    if not fuse_first:
        fuse(model)
    assert_close(train_once(model, batch), train_once(plain, batch))
    assert calls == LLAMA


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_compiles_as_one_graph(family):
    fused, plain, _ = twins(build(family, use_cache=False).eval())
    batch = padded_batch()
    del batch["attention_mask"]
    torch.compiler.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_close(train_once(fused, batch), train_once(plain, batch))


def test_autocast_keeps_fewer_bytes_for_backward():
    def saved_bytes(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
        return sum(storage.nbytes() for storage in storages.values())

    fused, plain, _ = twins(build("llama"))
    batch = padded_batch(128)
    assert saved_bytes(fused) < 0.75 * saved_bytes(plain)


@pytest.mark.slow
def test_pretrained_gpt2_keeps_its_loss_on_real_text(calls):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"can't download {name}")
    tokens = tokenizer(pydoc_data.topics.topics["execmodel"], truncation=True, max_length=800, return_tensors="pt")
    with torch.no_grad():
        expected = model(**tokens, labels=tokens.input_ids).loss
        fuse(model)
        assert_close(model(**tokens, labels=tokens.input_ids).loss, expected)
    assert expected < 5
    assert calls == {"layer_norm": 13, "bias_gelu": 6, "linear_cross_entropy": 1}


@pytest.mark.parametrize("autocast", [False, True])
def test_gated_mlp_on_a_gpu_saves_two_wide_tensors_of_three(autocast):
    fused, plain, _ = twins(build("llama"))
    batch, widths = padded_batch(), []
    with sizes.as_on_gpu(), torch.autocast("cpu", enabled=autocast):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: widths.append(t.shape) or t, lambda t: t):
            fused(**batch)
        if not autocast:
            assert_close(train_once(fused, batch), train_once(plain, batch))
    wide = batch["input_ids"].numel() * fused.config.intermediate_size
    assert [shape.numel() for shape in widths].count(wide) == 2 * fused.config.num_hidden_layers
