"""The private names of transformers and peft that the package uses. A failure names what an upgrade broke."""

import inspect
import json
import math
import pickle
import re
from pathlib import Path

import peft
import pytest
import torch
from support.tiny_models import tiny_model
from transformers import GenerationConfig, GptOssForCausalLM, LlamaConfig, LlamaForCausalLM, MambaConfig
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.utils import hub

from speed_strategy import _transformers_compat as compat
from speed_strategy.recipe import _compat as peft_compat


def llama(**options):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, **options))


def router_logits_are_seen_as_they_are_recorded():
    model, counts = tiny_model("mixtral"), []
    for block in model.model.layers:
        block.register_forward_hook(lambda *_: counts.append(len(compat.recorded_router_logits())))
    model(torch.ones(1, 2, dtype=torch.long), output_router_logits=True)
    return counts == [1, 2]


def is_initialized_again():
    model = llama()
    torch.nn.init.zeros_(model.lm_head.weight)
    compat.mark_uninitialized(model)
    model.initialize_weights()
    return model.lm_head.weight.any()


def saving_reverses_the_conversions():
    compat.set_weight_conversions(model := llama(), [WeightRenaming("in_files", "lm_head")])
    return list(revert_weight_conversion(model, {"lm_head.weight": model.lm_head.weight})) == ["in_files.weight"]


def router_stays_in_fp32():
    model = llama()
    model._keep_in_fp32_modules_strict = {"router"}
    return list(compat.weights_kept_in_fp32(model, torch.bfloat16)) == ["router"]


def generation_config_is_kept():
    settings = GenerationConfig.from_model_config(LlamaConfig())
    before = settings.to_dict()["_from_model_config"]
    compat.keep_as_saved(settings)
    return before and not settings.to_dict()["_from_model_config"]


def infinity_is_decoded():
    return compat.decode_special_floats(json.loads(LlamaConfig(limit=math.inf).to_json_string()))["limit"] == math.inf


def only_mambas_own_layers_are_refused():
    model = torch.nn.Module()
    model.config = MambaConfig()
    refused = [peft_compat.is_refused_in_mamba(peft.LoraConfig(), model, name) for name in ("out_proj", "in_proj")]
    return refused == [True, False]


def adapters_go_off_and_on():
    model, ids = llama(), torch.ones(1, 2, dtype=torch.long)
    base = model(ids).logits
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)
    with peft_compat.adapters_off(model):
        off = model(ids).logits
    return torch.equal(off, base) and not torch.equal(model(ids).logits, base)


def cached_files_takes(keyword):
    return lambda: keyword in inspect.signature(hub.cached_files).parameters


def recorders_are_removed():
    model, ids = llama(), torch.ones(1, 2, dtype=torch.long)
    with compat.leaving_no_recorders(model):
        model(ids, output_hidden_states=True)
    return pickle.dumps(model) and len(model(ids, output_hidden_states=True).hidden_states) == 2


def loss_is_replaced():
    vars(model := llama()).update(compat.own_loss_function(len))
    return model.loss_function is len


CHECKS = {
    "_output_capturing_hooks_installed": recorders_are_removed,
    "_active_collector": router_logits_are_seen_as_they_are_recorded,
    "_loss_function": loss_is_replaced,
    "_attn_implementation": lambda: compat.attention_implementation(llama(attn_implementation="eager")) == "eager",
    "_experts_implementation": lambda: compat.experts_implementation(LlamaConfig(experts_implementation="x")) == "x",
    "_init_weights": lambda: compat.initializes_itself(llama()),
    "_is_hf_initialized": is_initialized_again,
    "_weight_conversions": saving_reverses_the_conversions,
    "_keys_to_ignore_on_load_missing": lambda: hasattr(llama(), "_keys_to_ignore_on_load_missing"),
    "_keys_to_ignore_on_save": lambda: not compat.unsaved_weights(llama()),
    "_get_dtype_plan": router_stays_in_fp32,
    "_from_model_config": generation_config_is_kept,
    "_decode_special_floats": infinity_is_decoded,
    "_raise_exceptions_for_missing_entries": cached_files_takes("_raise_exceptions_for_missing_entries"),
    "_raise_exceptions_for_connection_errors": cached_files_takes("_raise_exceptions_for_connection_errors"),
    "_compatible_flash_implementations": lambda: (
        "flash_attention_2" not in compat.only_flash_kernels(GptOssForCausalLM)
    ),
    "_disable_adapters": adapters_go_off_and_on,
    "_check_lora_target_modules_mamba": only_mambas_own_layers_are_refused,
}


@pytest.mark.parametrize("name", CHECKS)
def test_private_name_still_does_what_we_use_it_for(name):
    assert CHECKS[name]()


def test_every_private_name_has_a_check():
    source = inspect.getsource(compat) + inspect.getsource(peft_compat)
    assert set(re.findall(r"\b_[a-z]\w+", source)) - {"_forward_hooks"} == CHECKS.keys()  # That one is torch's.


def test_no_other_file_uses_them():
    files = (path for path in Path(compat.__file__).parent.rglob("*.py") if not path.name.endswith("_compat.py"))
    pattern = re.compile(rf"\b({'|'.join(CHECKS)})\b")
    assert [path.name for path in files if pattern.search(path.read_text(encoding="utf-8"))] == []
