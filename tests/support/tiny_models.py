"""Any causal language model of transformers, shrunk by the names of its sizes. It keeps each kind of layer and part."""

import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 5_000_000
_DEPTH = r"(num|n|num_hidden|decoder|encoder|num_decoder|num_encoder|conf_num_hidden)_layers?|depth|num_blocks"
# The first pattern that matches a key gives its largest value.
_SIZES = {
    _DEPTH: 2,
    r"(mamba_n|mamba_num)_heads": 8,
    r"qk_head_dim|swa_head_dim|attention_head_dim": 16,
    r".*(head_dim|head_size|d_head|headdim|dim_head)|kv_channels|d_kv": 8,
    r"rotary_dim": 4,
    r".*(heads|n_head|query_groups)": 4,
    r"index_topk|indexer_budget": 512,
    r".*(per_tok|per_token|top_?k|topk_experts|moe_k)": 2,
    r".*(n_groups?|topk_group|first_k_dense_replace|num_dense_layers)": 1,
    r".*experts|zero_expert_num": 4,
    r".*(intermediate|ffn|_ff|dff|inner|mlp_dim|feed_forward|d_ssm|attention_hidden).*": 64,
    r".*(hidden_size.*|embd|d_model|emb_dim|embed_dim|embedding_dim|embedding_size|proj_dim|lru_width|_channels?)": 32,
    r".*(put_dim|_in_dim|_out_dim|put_size|codebook_dim|codebook_size|filters|hidden_dimension)": 32,
    r".*(rank|d_state|state_size)": 8,
    r"(mamba_)?chunk_size": 16,
    r".*(max_position_embeddings|n_positions|n_ctx|max_seq_len)": 512,
    r".*(group_vocab|vocab_size_base)": 64,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 512, "indexer_compress_ratio": 4}
_NO_WINDOWS = {"per_layer_config": None, "layer_types": ["indexed_attention"] * 3}
# What the names don't tell. A dict goes into the part of that name.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {"num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": None,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "num_hidden_layers": 2},
    "qwen4_exp_text": _INDEXER,
    "qwen4_exp": {"text_config": _INDEXER},
    "dots3_note_text": _NO_WINDOWS,
    "dots3_note": {"text_config": _NO_WINDOWS},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {
        "hybrid_layer_ids": [1],
        "num_hidden_layers": 2,
        "layers_block_type": ["mamba", "hybrid"],
        "mamba_headdim": 8,
        "n_mamba_heads": 8,
    },
    "gemma3": {"vision_config": {"image_size": 32, "patch_size": 8}, "mm_tokens_per_image": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
}


# Some families leave these unset, and can't be built so.
_UNSET = {
    "head_dim": 8,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


class NotTiny(Exception):
    pass


def tiny_config(model_type, vocab_size=384, **options):
    """`options` are set last. A dict among them is merged into the part of that name, such as text_config."""
    kind = CONFIG_MAPPING[model_type]
    values = _shrunk(kind().to_dict(), vocab_size)
    config = kind.from_dict(_merged(_merged(values, _SPECIAL.get(model_type, {})), options))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise NotTiny(f"{model_type} still has {count:,} parameters")
    return kind.from_dict(config.to_dict())


def tiny_model(model_type, vocab_size=384, **options):
    """The class that the family's checkpoints have, so with a multimodal base's towers. It is in evaluation mode."""
    config = tiny_config(model_type, vocab_size, **options)
    is_multimodal = "vision_config" in config.sub_configs
    auto = AutoModelForImageTextToText
    if not (is_multimodal and type(config) in auto._model_mapping):
        auto = AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32).eval()


def _shrunk(values, vocab_size):
    depth = values.get("num_hidden_layers") or values.get("num_layers")
    per_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth}
    # A list of the numbers of layers is as long, but tells of no kinds.
    named = [value for value in per_layer.values() if value != list(range(depth))]
    kinds = list(zip(*(map(str, value) for value in named), strict=True))
    layers = sorted({kinds.index(kind) for kind in kinds} | {0, 1})[:6]
    small = {}
    for key, value in values.items():
        if key in per_layer and depth > 2:
            value = [value[layer] for layer in layers]
        if key == "per_layer_config" and value:
            own = {int(layer): changes for layer, changes in value.items()}
            small[key] = {new: _shrunk(own[old], vocab_size) for new, old in enumerate(layers) if old in own}
        elif isinstance(value, dict) and key.endswith(("config", "coder")):
            small[key] = _shrunk(value, vocab_size)
        elif kinds and depth > 2 and key in ("num_hidden_layers", "num_layers"):
            small[key] = len(layers)
        elif key in per_layer:
            small[key] = [_size(key, item, vocab_size) for item in value]
        else:
            small[key] = _size(key, value, vocab_size)
    return small | {key: True for key in ("is_decoder", "causal") if key in small}


def _size(key, value, vocab_size):
    if re.fullmatch(r".*_token_(id|index)", key) and value is not None:
        special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return special.get(key, vocab_size - 1 - sum(key.encode()) % 16)
    if type(value) is float and re.search(r"drop|jitter", key):
        return 0.0
    if type(value) is not int:
        return _UNSET.get(key) if value is None else value
    if re.fullmatch(r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?", key):
        return vocab_size
    return next((min(value, size) for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)


def _merged(values, changes):
    nested = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(values.get(key), dict)}
    return values | changes | {key: _merged(values[key], changes[key]) for key in nested}
