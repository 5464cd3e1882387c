"""Tiny models with random weights."""

import pytest
import torch

from tests.nn.twins import randomized, real_tokens

transformers = pytest.importorskip("transformers")

VOCABULARY, WIDTH = 50, 32
BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "distilbert")

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = _SIZES | {"intermediate_size": 48}
_GROUPED = _WIDE | {"num_key_value_heads": 2, "head_dim": 8}
_SETTINGS = {
    "distilbert": _SIZES | {"hidden_dim": 48},
    "gpt2": _SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "bloom": _SIZES,
    "bart": {"d_model": WIDTH}
    | {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
    "t5": {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 1},
    "mixtral": _GROUPED
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "vit": _WIDE | {"image_size": 12, "patch_size": 4},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 4},
    "modernbert": _WIDE | {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 2},
    "gemma2": _GROUPED
    | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "gpt_oss": _GROUPED
    | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2}
    | {"experts_implementation": "eager"},  # torch 2.8 has no grouped product on a CPU
}


def build(kind, head="", attention="eager", dropout=0.0, **settings):
    """`head` completes the name of an auto class. The same arguments give the same weights."""
    if (kind, attention) == ("t5", "sdpa") and not transformers.T5Model._supports_sdpa:
        pytest.skip(f"in transformers {transformers.__version__}, T5 has only eager attention")
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, **tokens | _SETTINGS.get(kind, _WIDE) | settings
    )
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and value:
            setattr(config, name, dropout)
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{head}")
    return randomized(auto.from_config(config, attn_implementation=attention)).train()


def batch(side="right"):
    """The inputs, and where their real tokens are."""
    real = real_tokens(side)
    ids = torch.randint(3, VOCABULARY, real.shape) * real
    return {"input_ids": ids, "attention_mask": real.long()}, real


def masked_batch():
    inputs, real = batch()
    chosen = real & (torch.rand(real.shape) < 0.5)
    return inputs | {"labels": inputs["input_ids"].where(chosen, -100)}


def enable_checkpointing(model, reentrant):
    """transformers 5.20 has only the older name."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
