"""Builds any text architecture of transformers small, and compares it with its accelerated twin."""

import copy
import warnings

import torch

import fastformer as ff
from fastformer.blocks.layout import Layout
from tests.huggingface.models import transformers
from tests.nn.twins import assert_twins, randomized, real_tokens

auto = transformers.models.auto.modeling_auto

_HEADS = {
    "ForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "ForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
KINDS = sorted({kind for names in _HEADS.values() for kind in names})

_SMALL = {
    32: "hidden_size d_model embedding_size emb_dim embed_dim dim n_embd word_embed_proj_dim"
    " pooler_hidden_size true_hidden_size intra_bottleneck_size input_embedding_size"
    " output_embedding_size attention_hidden_size lru_width cross_attention_hidden_size",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner hidden_dim dff"
    " ffn_hidden_size intermediate_size_mlp shared_intermediate_size dense_intermediate_size"
    " mlp_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"
    " moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank index_head_dim"
    " mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size mamba_d_head"
    " mamba_head_dim entity_vocab_size entity_emb_size",
    8: "head_dim d_kv d_head v_head_dim kv_channels global_head_dim linear_key_head_dim"
    " linear_value_head_dim linear_head_dim hidden_size_per_layer_input swa_head_dim qk_head_dim",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_heads n_heads"
    " n_head num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window local_attention mamba_n_heads"
    " linear_num_key_heads linear_num_value_heads mamba_num_heads index_n_heads zero_expert_num"
    " num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"
    " swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    64: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input"
    " max_position_embeddings",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "vocab_size",
    "n_routed_experts",
    "num_experts_per_tok",
)
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers")
_DEPTHS += ("encoder_layers", "decoder_layers", "num_encoder_layers")
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
# Sizes that depend on one another, and kinds of layer that the first four would lack.
_SPECIAL = {
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"intermediate_size": 48, "laurel_rank": 4, "num_kv_shared_layers": 0},
    "gemma4_text": {"num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "roc_bert": dict.fromkeys(("shape_vocab_size", "pronunciation_vocab_size"), 8),
    "xmod": {"default_language": "en_XX"},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
_MOST_PARAMETERS = 3e6


class Unbuildable(Exception):
    pass


def _shrunk(settings):
    """Four layers, which in most hybrids include each kind."""
    small = {}
    depth = next((settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)), None)
    for name, value in settings.items():
        if name in _SIZES and (type(value) is int or (value is None and name in _NEEDED)):
            value = _SIZES[name]
        elif name in _DEPTHS and type(value) is int:
            value = min(value, 4)
        elif name in _TOKENS and (value is not None or name.startswith(("pad", "decoder"))):
            value = _TOKENS[name]
        elif str(name).endswith(("_token_id", "_token_index")) and type(value) is int:
            value = min(value, 63)
        elif any(part in str(name) for part in ("drop", "jitter")) and isinstance(value, float):
            value = 0.0
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth and depth > 4:
            value = [*value[:3], next((v for v in value if v not in value[:3]), value[3])]
        small[name] = value
    if small.get("qk_rope_head_dim") and "head_dim" in small:  # there it sizes the rotary part
        small["head_dim"] = small["qk_rope_head_dim"]
    small.pop("per_layer_config", None)
    return small


def build_small(kind):
    """Raises `Unbuildable` if the stock model does not run at these sizes."""
    head = next(head for head, names in _HEADS.items() if kind in names)
    make = getattr(transformers, f"AutoModel{head}").from_config
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        settings = _shrunk(config_class().to_dict())
        settings |= _SPECIAL.get(kind, {})
        if head == "ForSeq2SeqLM":
            settings.setdefault("decoder_start_token_id", 2)
        if head == "ForCausalLM" and "is_decoder" in settings:
            settings["is_decoder"] = True
        config = config_class.from_dict(settings)
        with torch.device("meta"):
            if make(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
                raise ValueError("it has sizes under other names")
        torch.manual_seed(0)
        model = randomized(make(config, experts_implementation="eager").float()).train()
        copy.deepcopy(model)(**labelled_batch(model, "right")[0]).loss.backward()
    except Exception as error:
        raise Unbuildable(f"{kind} does not build small: {error!r}"[:200]) from error
    return model


def labelled_batch(model, side):
    """The inputs, and where the logits of real tokens are."""
    torch.manual_seed(1)
    real = real_tokens(side, (9, 3, 6))
    ids = torch.randint(4, 50, real.shape).where(real, 1)
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    if model.config.is_encoder_decoder:
        real = real_tokens("right", (4, 8, 2))
        ids = torch.randint(4, 50, real.shape)
    return inputs | {"labels": ids.where(real, -100)}, real


def compare(stock, monkeypatch):
    """Asserts stock's loss, logits and gradients. Returns why it ran padded, or None."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fused = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
        packs, pack = [], Layout.pack
        for side in ("left", "right"):
            inputs, real = labelled_batch(stock, side)

            def run(model, inputs=inputs, real=real):
                torch.manual_seed(2)
                outputs = model(**inputs)
                return torch.cat([outputs.loss.flatten(), outputs.logits[real].flatten()])

            monkeypatch.setattr(Layout, "pack", lambda *args: packs.append(1) or pack(*args))
            packs.clear()  # the left side's include the proof's
            assert_twins(fused, stock, run, 2e-4)
    reasons = [str(w.message) for w in said if "skip_padding" in str(w.message)]
    reasons += [str(w.message) for w in said if "nothing to swap" in str(w.message)]
    assert packs or reasons, "it ran padded, and did not say so"
    return reasons[0] if reasons else None
