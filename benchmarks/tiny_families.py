"""Builds any of transformers' causal language models at a tiny size, by shrinking its default config."""

import re
from typing import Any

import torch
import transformers
from torch import nn

VOCABULARY, HIDDEN, LAYERS = 307, 64, 4
_MOST_PARAMETERS = 30_000_000

# The first pattern that matches an option's whole name gives its size.
_SIZES = {
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r"unpadded_vocab_size": VOCABULARY - 3,
    r"(decoder_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base": VOCABULARY,
    r"(num_)?(hidden_|decoder_|encoder_)?layers|n_layers?|num_blocks|depth": LAYERS,
    r"(swa_)?num_(key_value|kv)_heads": 4,
    r"mamba_(n|num)_heads": 8,
    r".*_heads|n_head": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim|.*state_size|mamba_d_state|.*chunk_size|index(er)?_(topk|budget)": 8,
    r".*head_dim|d_head|dim_head|mamba_d_head|kv_channels|d_kv|.*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    r"hidden_size|d_model|n_embd|emb_dim|.*embedding_(size|dim)|word_embed_proj_dim|lru_width|ple_embed_dim": HIDDEN,
    r"mamba_d_ssm": 2 * HIDDEN,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|feed_forward_size": 48,
    r".*num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2}
# What the patterns don't get right, and defaults that no model could run with.
_OPTIONS: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 8} for name in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bailing_hybrid": {"head_dim": 8, "n_group": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "hidden_size": HIDDEN // 2,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
        "attn_layers": ["local"] * 2,
    },
    "t5": {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "layers_block_type": ["hybrid", "mamba"] * 2},
}


def build(family: str) -> nn.Module:
    """T5, with its gate, may be named too. All weights get noise, since ones and zeros would hide their misuse."""
    default = transformers.AutoConfig.for_model(family)
    config = type(default)(**_shrunk(default) | _OPTIONS.get(family, {}))
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := sum(param.numel() for param in auto.from_config(config).parameters())) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.05)
    return model.train()


def _shrunk(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in vars(config).items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = _shrunk(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif size is not None and type(value) is int and value > 0:
            options[name] = min(size, value)
        elif name.endswith("token_id") and value is not None and size is not None:
            options[name] = size
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None) > LAYERS:
            # An entry for each layer. Every kind of layer is kept.
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            options[name] = [size] * LAYERS if size else (kinds + value[-1:] * LAYERS)[:LAYERS]
    return options
