"""Layers with RMSNorm, gated nets and rotary or relative positions, as whole blocks."""

import copy
import functools
import pickle
from pathlib import Path

import pytest
import torch

import fastformer as ff
from fastformer.blocks import fused
from tests.huggingface.models import batch, build, enable_checkpointing, transformers
from tests.nn.twins import accelerated, assert_near, assert_twins, assert_untouched

_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma": _GROUPED,
    "gemma2": {},
    "gemma3_text": _GROUPED | _WINDOWS,
    "phi3": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "glm": _GROUPED,  # interleaved and partial
    "modernbert": {},
}


@functools.cache
def small(kind):
    return build(kind, **FAMILIES[kind])


def runner(model, side="right", dtype=None):
    inputs, real = batch(side)
    inputs |= {"use_cache": False} if hasattr(model.config, "use_cache") else {}

    def run(model):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return model(**inputs)[0][real].float()

    return run


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
    return peft.get_peft_model(copy.deepcopy(model), config)


@pytest.fixture
def nodes(monkeypatch):
    """Gains an entry for each layer that runs as one autograd node."""
    layers, try_run = [], fused.try_run

    def counted(block, layer, *args):
        result = try_run(block, layer, *args)
        layers.extend([layer] * (result is not None))
        return result

    monkeypatch.setattr(fused, "try_run", counted)
    return layers


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_layer_is_one_node_with_stocks_results(kind, lora, nodes):
    stock = with_lora(small(kind), init_lora_weights=False) if lora else small(kind)
    for packs in (False, True):
        model = accelerated(stock, skip_padding=packs)
        for dtype, tolerance in ((None, 1e-4), (torch.bfloat16, 0.15)):
            run = runner(stock, "right" if packs else "left", dtype)
            run(model), nodes.clear()  # the proof that packing is safe
            ops = assert_twins(model, stock, run, tolerance)
            assert len(nodes) == 2
            assert ops["packed_attention" if packs else "attention"] == 2


def test_half_weights(nodes):
    stock = copy.deepcopy(small("gemma3_text")).bfloat16()
    assert_twins(accelerated(stock), stock, runner(stock), 0.15)
    assert len(nodes) == 2


def test_tables_with_each_entry_twice_in_a_row(nodes):
    stock = build("ernie4_5", **_GROUPED)
    assert_twins(accelerated(stock), stock, runner(stock), 1e-4)
    assert len(nodes) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_training_fills_a_cache_that_can_be_used(kind, casts, nodes):
    stock, ids, dtypes = small(kind), torch.randint(3, 50, (2, 9)), []

    def run(model):
        with torch.autocast("cpu", enabled=casts):
            first = model(ids[:, :6])
            cache = first.past_key_values
            dtypes.append([(layer.keys.dtype, layer.values.dtype) for layer in cache.layers])
            return torch.cat((first[0], model(ids[:, 6:], past_key_values=cache)[0]), 1)

    assert_twins(accelerated(stock), stock, run, 0.15 if casts else 1e-4)
    assert dtypes[0] == dtypes[1]
    assert len(nodes) == 2  # those of the first call


def test_decoding_takes_the_stock_forward(nodes):
    with torch.no_grad():
        assert accelerated(small("llama"))(**batch()[0]).past_key_values.get_seq_length() == 7
    assert not nodes


@pytest.mark.parametrize("net", ["relu", "gated-gelu"])
@pytest.mark.parametrize("packs", [False, True])
def test_t5s_layers_are_nodes_once_the_first_has_made_the_bias(net, packs, nodes):
    stock = build("t5", "ForSeq2SeqLM", "sdpa", feed_forward_proj=net)
    model, (inputs, real) = accelerated(stock, skip_padding=packs), batch()
    inputs |= {"labels": inputs["input_ids"].where(real, -100)[:, :5].clone(), "use_cache": False}

    def run(model):
        return model(**inputs).logits[real[:, :5]]

    run(model), nodes.clear()
    assert ("packed_attention" in assert_twins(model, stock, run, 1e-4)) == packs
    assert nodes == [model.encoder.block[1], model.decoder.block[1]]


def test_t5_with_one_projection_in_fp32_casts_as_stock_does(nodes):
    stock, (inputs, real) = build("t5", attention="sdpa").encoder.bfloat16(), batch()
    for block in stock.block:
        block.layer[1].DenseReluDense.wo.float()
    assert_twins(accelerated(stock), stock, lambda m: m(**inputs)[0][real].float(), 0.15)
    assert not nodes


@pytest.mark.parametrize("change", ["unequal halves", "learned", "head norm hook"])
def test_what_a_block_cannot_do_runs_as_stock(change, nodes):
    stock = copy.deepcopy(small("gemma3_text"))
    model, run = accelerated(stock), runner(stock)
    run(model), nodes.clear()
    for each in (model, stock):
        if change == "head norm hook":
            for layer in each.layers:
                layer.self_attn.q_norm.register_forward_hook(lambda *call: call[2].flip(1))
            continue
        each.gain = torch.nn.Parameter(torch.ones(8), requires_grad=change == "learned")
        each.gain.data[-1] += change == "unequal halves"
        each.rotary_emb.register_forward_hook(
            lambda _, args, out, gain=each.gain: (out[0], out[1] * gain)
        )
    assert_twins(model, stock, run, 1e-4)
    assert not nodes


def backwards(x):
    first, second = x.chunk(2, -1)
    return torch.cat((second, -first), -1)


def clipped(x):
    first, second = x.clamp(-2, 2).chunk(2, -1)
    return torch.cat((-second, first), -1)


@pytest.mark.parametrize("rotate_half", [backwards, clipped])
def test_a_rotation_that_is_patched_later_is_read_again(rotate_half, nodes, monkeypatch):
    stock = small("llama")
    model, run = accelerated(stock), runner(stock)
    run(model)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", rotate_half)
    assert_twins(model, stock, run, 1e-4)
    assert len(nodes) == 2  # those of the first call


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("olmo2", {}), ("granite", {"residual_multiplier": 0.5}), ("olmo", {"clip_qkv": 0.3})],
)
def test_other_layers_get_the_leaves(kind, settings, nodes, monkeypatch):
    monkeypatch.setattr("fastformer.nn.chains.FEWEST_ELEMENTS", 0)
    stock = build(kind, **settings)
    ops = assert_twins(accelerated(stock), stock, runner(stock), 1e-4)
    assert ops["gated_feed_forward"] == 2
    assert ("add_rms_norm" in ops) == (kind != "olmo")
    assert not nodes


def test_checkpointing_copies_and_restore(nodes):
    stock = small("qwen3")
    model = pickle.loads(pickle.dumps(accelerated(stock)))
    assert_untouched(ff.restore(copy.deepcopy(model)), stock)
    enable_checkpointing(model, reentrant=False)
    assert_twins(model, stock, runner(stock), 1e-4)
    assert len(nodes) >= 2


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_smollm2_trains_as_stock_does(lora, nodes, request):
    from huggingface_hub import try_to_load_from_cache

    if not request.config.getoption("--all-architectures"):
        pytest.skip("takes minutes, and so needs --all-architectures")
    cached = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
    if not isinstance(cached, str):
        pytest.skip("HuggingFaceTB/SmolLM2-135M has not been downloaded")
    folder = Path(cached).parent
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stock = with_lora(stock) if lora else stock
    text = (Path(__file__).parents[2] / "docs" / "swapping.md").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text[:3000], return_tensors="pt")
    batches = ids.input_ids[0, : 3 * 12].view(3, 1, 12)

    def train(model):
        weights = [p for p in model.train().parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=3e-4 if lora else 2e-5, eps=1e-4, fused=True)
        start, losses = [weight.detach().clone() for weight in weights], []
        for step in range(30):
            loss = model(batches[step % 3], labels=batches[step % 3], use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        moves = [(now.detach() - then).flatten() for now, then in zip(weights, start, strict=True)]
        return torch.stack(losses), torch.cat(moves)

    (losses, moves), (stock_losses, stock_moves) = train(accelerated(stock)), train(stock)
    assert len(nodes) == 30 * stock.config.num_hidden_layers
    assert stock_losses[-3:].mean() < 0.8 * stock_losses[:3].mean()
    assert_near(losses, stock_losses, 1e-4)
    assert (moves - stock_moves).norm() < 1e-3 * stock_moves.norm()
