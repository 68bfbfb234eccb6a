"""Every architecture in transformers' causal and seq2seq tables, built tiny from its own default config."""

import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from tests import tiny
from trl_ext.models.families import REFUSED

_SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
ARCHITECTURES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_SEQ2SEQ})
UNTESTED = {"gemma3n": "its vision tower needs timm; its text model, `gemma3n_text`, passes"}
USABLE = [name for name in ARCHITECTURES if name not in REFUSED and name not in UNTESTED]
POSITIONS = 48
VOCABULARY = 32

_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|num_blocks"
# A whole number whose name fits a pattern becomes that pattern's size. The first that fits counts.
_SIZES = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_(en|de)coder_position_embeddings|max_(position_embeddings|target_positions|seq_len)": POSITIONS,
    r"n_positions|n_ctx|model_max_length|context_length|original_max_position_embeddings": POSITIONS,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_attention|attention_window": 4,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": 32,
    r"(cross_attention|out|audio|encoder|attention)_hidden_size|(in|out)put_embedding_size": 32,
    r"hidden_dim|downsample_hidden_size|adapter_(in|out)_dim|adapter_input_size|conv_dim|output_channels": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_size_mlp)|d_ff|dff|dim_ff|d_inner|mlp_dim": 32,
    r"mamba_(n|num)_heads": 8,
    r"index_(n|num)_heads": 32,  # with fewer, the scores of two keys are often both 0, and top-k picks either
    r".*(key_value|kv|num_key)_heads|num_query_groups": 2,
    r".*heads|n_head": 4,
    r"qk_head_dim": 16,
    r"index(er)?_head_dim": 16,
    r".*head_dim|d_kv|d_head|dim_head|kv_channels|mamba_d_head|query_pre_attn_scalar": 8,
    r".*experts_per_tok(en)?|moe_k|moe_topk": 2,
    r"(num|n|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r".*_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input|.*chunk_size|hc_lowrank": 8,
    r"index_topk|local_radius|rotary_dim|blank_token_id": 4,
    r"image_size": 16,
    r"patch_size": 8,
    r"mm_tokens_per_image": 4,
    _DEPTH: 2,
}
_TOKENS = {"pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}

# What the patterns cannot know.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 16, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 32, "encoder_config": {"hidden_size_global": 32}}
    | {"decoder_config": {"hidden_size_global": 32}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp", *["full_attention", "mlp"] * 2]}
    | dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {2: {"head_dim": 16}}},
    "encoder-decoder": {"encoder": {"is_decoder": False}, "decoder_start_token_id": tiny.BOS} | _TOKENS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "intermediate_size": 32, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "head_dim": 16}
    | {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mixtral": {"router_jitter_noise": 0.1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_kv_heads": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "roc_bert": {"shape_vocab_size": 32, "pronunciation_vocab_size": 32},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "t5": {"decoder_start_token_id": tiny.PAD},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [2], "attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def _shrunk(settings):
    settings = {name: value for name, value in settings.items() if name not in ("id2label", "label2id")}
    depth = next((value for name, value in settings.items() if re.fullmatch(_DEPTH, str(name)) and value), None)
    by_layer = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth}
    of_kinds = [value for name, value in by_layer.items() if "type" in name or name == "no_rope_layers"]
    kinds = list(zip(*of_kinds, strict=True))
    layers = sorted({0, 1, *map(kinds.index, kinds)})  # one of each kind
    small = {}
    for name, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(name))), None)
        if name in by_layer:
            value = [size or value[layer] for layer in layers] if depth > 1 else value
        elif name == "per_layer_config":
            by_index = {int(layer): _shrunk(each) for layer, each in (value or {}).items()}
            value = {place: by_index[layer] for place, layer in enumerate(layers) if layer in by_index}
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif name in _TOKENS:
            value = _TOKENS[name]
        elif type(value) is int and value > 1 and size:
            value = len(layers) if re.fullmatch(_DEPTH, name) else size
        elif type(value) is int and name.endswith("start_token_id") and "decoder" in name:
            value = min(value, tiny.EOS)
        small[name] = value
    if "num_key_value_heads" in small and settings["num_key_value_heads"] == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "is_decoder" in small and not small.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return _merged(small, _SPECIAL.get(small.get("model_type"), {}))


def _merged(settings, changes):
    nested = {name: _merged(settings.get(name) or {}, each) for name, each in changes.items() if isinstance(each, dict)}
    return settings | changes | nested


def config(name, **changes):
    default = hf.AutoConfig.for_model(name)
    return type(default)(**_merged(_shrunk(default.to_dict()), changes))


def model(name, **changes):
    """Its weights are large enough for a wrong mask or position to show, and no gate is shut."""
    settings = config(name, **changes)
    loader = hf.AutoModelForSeq2SeqLM if name in _SEQ2SEQ else hf.AutoModelForCausalLM
    with torch.device("meta"):
        size = loader.from_config(settings).num_parameters()
    assert size < 2e7, f"{name} still has {size} weights: add its sizes to _SIZES or _SPECIAL"
    torch.manual_seed(0)
    built = loader.from_config(settings, dtype="float32").eval()
    biases = [buffer for path, buffer in built.named_buffers() if path.endswith("bias") and path in built.state_dict()]
    for weight in (*built.parameters(), *biases):
        if weight.is_floating_point():
            weight.data += 0.15 * torch.randn_like(weight)
    return built
