"""Models and programs that take more from the stock attention than its result."""

import copy
import sys
import warnings

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.huggingface.models import VOCABULARY, WIDTH, batch, build, transformers
from tests.nn.twins import accelerated, assert_near, assert_twins, ops

GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
GEMMA = GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
SPARSE = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
SPARSE |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "first_k_dense_replace": 2}
SPARSE |= {"index_topk": 3, "index_head_dim": 8, "index_n_heads": 2}
BLOCKS = GROUPED | {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2}
BLOCKS |= {"dense_intermediate_size": 16, "rotary_dim": 4, "index_n_heads": 2, "index_head_dim": 8}
BLOCKS |= {"index_block_size": 2, "index_topk_blocks": 2}
SAM = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16}
SAM |= {"image_size": 16, "patch_size": 4, "window_size": 2, "global_attn_indexes": [0]}


def require(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    return kind


def implementation(model):
    return model.config._attn_implementation


def accelerated_or_told(stock):
    """For models that some releases of transformers let us serve. Also, whether this one did."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused = accelerated(stock)
    served = implementation(fused) == "fastformer"
    assert sum("keeps its own attention: " in str(w.message) for w in caught) == (not served)
    return fused, served


class TestModelsThatKnowSdpaByName:
    @pytest.mark.parametrize("how", ["accelerate", "by name"])
    @pytest.mark.parametrize("case", ["some logits", "static cache"])
    def test_gemma_4_stays_causal_when_it_drops_queries(self, case, how):
        kind, ids = require("gemma4_text"), batch()[0]["input_ids"][:1]
        stock = build(kind, "ForCausalLM", "sdpa", **GEMMA).eval()
        by_name = build(kind, "ForCausalLM", "fastformer", **GEMMA).eval()
        fused = accelerated(stock) if how == "accelerate" else by_name

        def logits(model):
            if case == "some logits":
                return model(ids, logits_to_keep=3).logits
            options = {"output_logits": True, "return_dict_in_generate": True}
            out = model.generate(ids, max_new_tokens=2, cache_implementation="static", **options)
            return torch.stack(out.logits)

        with ff.trace() as calls:
            assert_near(logits(fused), logits(stock))
        assert ops(calls)["attention"] >= 4

    def test_fetching_that_function_is_no_test_of_the_name(self):
        from transformers.models.sam2.modeling_sam2 import Sam2Attention

        from fastformer.huggingface.support import branches_on_sdpa

        assert not branches_on_sdpa(Sam2Attention)

    def test_a_users_module_keeps_the_name_that_it_asks_for(self):
        stock, inputs = build("llama", attention="sdpa"), batch()[0]

        class Norm(nn.Module):
            config = None

            def forward(self, x):
                return x if self.config._attn_implementation in ("eager", "sdpa") else 2 * x

        stock.norm = Norm()
        stock.norm.config = stock.config
        with pytest.warns(UserWarning, match='Norm takes another path unless the name is "sdpa"'):
            fused = accelerated(stock)
        assert_near(fused(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("deepseek_v32", SPARSE), ("glm_moe_dsa", SPARSE), ("minimax_m3_vl_text", BLOCKS)],
    ids=["deepseek", "glm", "minimax"],
)
def test_sparse_attention_keeps_its_choice_of_keys(kind, settings, attention):
    stock, (inputs, real) = build(require(kind), attention=attention, **settings), batch()
    fused, served = accelerated_or_told(stock)
    counts = assert_twins(fused, stock, lambda m: m(**inputs).last_hidden_state[real])
    assert counts["attention"] == 2 * served


def test_a_sink_for_each_query():
    from fastformer.huggingface.attention import attention_forward

    query, key, value = torch.randn(3, 2, 4, 5, 8)
    sinks = torch.randn(2, 4, 5, 1)
    out, _ = attention_forward(nn.Identity(), query, key, value, None, is_causal=False, sinks=sinks)
    weights = torch.cat([query @ key.mT / 8**0.5, sinks], -1).softmax(-1)
    assert_near(out.transpose(1, 2), weights[..., :-1] @ value)


@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_attention_that_the_user_registered_stays(name, monkeypatch):
    def values_alone(module, query, key, value, *args, **kwargs):
        return value.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, values_alone)
    stock, ids = build("bert", attention=name), batch()[0]["input_ids"]
    with pytest.warns(UserWarning, match=f'"{name}" may compute something else'):
        fused = accelerated(stock)
    assert not assert_twins(fused, stock, lambda m: m(ids)[0])["attention"]


@pytest.mark.filterwarnings("ignore:.*has it back")
def test_continuous_batching_gets_the_stock_attention():
    stock = build("llama", "ForCausalLM", "sdpa").eval()
    fused = accelerated(stock)
    options = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=4, max_batch_tokens=16
        ),
        "progress_bar": False,
    }
    with pytest.warns(UserWarning, match="continuous batching needs transformers' attention"):
        ours = fused.generate_batch([[5, 6, 7]], **options)
    expected = stock.generate(torch.tensor([[5, 6, 7]]), options["generation_config"])
    assert [out.generated_tokens for out in ours.values()] == expected[:, 3:].tolist()


class TestWeightsThatEagerAlwaysReturns:
    @pytest.mark.parametrize("kind", ["falcon", "longt5"])
    def test_a_model_that_collects_them_without_asking(self, kind):
        sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 4}
        stock, inputs = build(kind, **sizes if kind == "longt5" else {}), batch()[0]
        if kind == "longt5":
            inputs["decoder_input_ids"] = inputs["input_ids"]
        fused, _ = accelerated_or_told(stock)
        ours, theirs = (m(**inputs, output_attentions=True) for m in (fused, stock))
        names = [name for name in theirs if name.endswith("attentions")]
        assert names
        for name in names:
            assert_near(torch.stack(ours[name]), torch.stack(theirs[name]))
        with ff.trace() as calls:
            fused(**inputs)
        assert all(call.backend != "reference" for call in calls)

    @pytest.mark.parametrize(
        ("kind", "path"), [("bert", "encoder.layer.0.attention.self"), ("gpt2", "h.0.attn")]
    )
    def test_a_hook_on_the_attention_module(self, kind, path):
        stock, inputs, seen = build(kind), batch()[0], []
        for model in (accelerated(stock), stock):
            model.get_submodule(path).register_forward_hook(lambda *call: seen.append(call[2][1]))
            model(**inputs)
        assert_near(*seen)


class TestAttentionChosenWhenTheModelIsBuilt:
    @pytest.mark.parametrize("name", ["SamVision", "SamHQVision", "Data2VecVision"])
    def test_it_is_named_and_its_config_untouched(self, name):
        model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**SAM))
        before = copy.copy(vars(model.config))
        with pytest.warns(UserWarning, match=f"{name}Model keeps its own attention: "):
            ff.accelerate(model)
        assert vars(model.config) == before
        type(model)(model.config)

    def test_the_other_parts_of_its_model_are_swapped(self):
        with torch.device("meta"):
            model = transformers.SamModel(transformers.SamConfig(vision_config=SAM))
            with pytest.warns(UserWarning, match="SamVisionEncoder keeps its own attention"):
                ff.accelerate(model)
            assert implementation(model.vision_encoder) == "sdpa"
            assert implementation(model.mask_decoder) == "fastformer"
            transformers.SamModel(model.config)


def test_an_older_transformers_is_named_and_its_models_left_alone(monkeypatch):
    stock, inputs = build("bert"), batch()[0]
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.4.9")
    monkeypatch.delitem(sys.modules, "fastformer.huggingface", raising=False)
    needed = r"fastformer needs transformers 5\.5 or later, and found 5\.4\.9$"
    with pytest.raises(ImportError, match=needed):
        import fastformer.huggingface  # noqa: F401
    with pytest.warns(UserWarning, match=needed):
        fused = accelerated(stock)
    assert not assert_twins(fused, stock, lambda m: m(**inputs)[0])
