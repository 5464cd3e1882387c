import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer.models import Transformer, TransformerConfig
from fastformer.models.transformer.positions import sinusoids

SOURCE = torch.tensor([[5, 6, 7, 8, 2], [9, 2, 0, 0, 0], [4, 4, 3, 2, 0]])
LABELS = torch.tensor([[7, 2, -100, -100], [3, 9, 10, 2], [2, -100, -100, -100]])
VARIANTS = [
    {},
    {"norm_first": True},
    {"positions": "learned", "share_embeddings": False},
    {"positions": "rotary"},
    {"positions": "rotary", "norm_first": True},
]


def small(seed=0, **changes):
    sizes = {"vocab_size": 11, "d_model": 16, "nhead": 2, "dim_feedforward": 24, "dropout": 0.0}
    sizes |= {"num_encoder_layers": 2, "num_decoder_layers": 2}
    torch.manual_seed(seed)
    model = Transformer(TransformerConfig(**sizes | changes))
    for parameter in model.parameters():
        # Or a bias, a norm or learned positions in the wrong place would not show.
        if parameter.dim() == 1 or len(parameter) == model.config.max_positions:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def plain_logits(weights, config, source, target):
    """The paper's formulas for one unpadded pair, with pre-norm in its usual arrangement."""
    width, table = config.d_model, weights["embedding.weight"]

    def apply(name, x):
        pair = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return F.layer_norm(x, (width,), *pair) if name.endswith("norm") else F.linear(x, *pair)

    def rotate(heads):
        pairs, half = torch.complex(*heads.chunk(2, -1)), heads.shape[-1] // 2
        angles = torch.arange(heads.shape[1])[:, None] / 10000 ** (torch.arange(half) / half)
        turned = pairs * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    def attend(*qkv, causal=None):
        q, k, v = (t.unflatten(1, (config.nhead, -1)).transpose(0, 1) for t in qkv)
        if causal is not None and config.positions == "rotary":
            q, k = rotate(q), rotate(k)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)

    def sublayer(kind, at, x, memory):
        if kind == "self":
            heads = attend(*apply(f"{at}.self_qkv", x).chunk(3, 1), causal=memory is not None)
        elif kind == "cross":
            pair = apply(f"{at}.cross_key_value", memory).chunk(2, 1)
            heads = attend(apply(f"{at}.cross_query", x), *pair)
        else:
            return apply(f"{at}.contract", apply(f"{at}.expand", x).relu())
        return apply(f"{at}.{kind}_out", heads)

    def stack(name, ids, memory=None):
        waves = [
            [(math.sin, math.cos)[i % 2](p / 10000 ** (i // 2 * 2 / width)) for i in range(width)]
            for p in range(len(ids))
        ]
        side = "source" if memory is None else "target"
        added = table.new_tensor(waves) * (config.positions == "sinusoidal")
        if config.positions == "learned":
            added = weights[f"{side}_positions.weight"][: len(ids)]
        own = (
            table
            if memory is not None or config.share_embeddings
            else weights["source_embedding.weight"]
        )
        x, opening = own[ids] * width**0.5 + added, f"{name}.input_norm"
        kinds = ("self", "feed_forward") if memory is None else ("self", "cross", "feed_forward")
        for at in (f"{name}.layers.0", f"{name}.layers.1"):
            for kind in kinds:
                if config.norm_first:
                    x = x + sublayer(kind, at, apply(opening, x), memory)
                    opening = f"{at}.{kind}_norm"
                else:
                    x = apply(f"{at}.{kind}_norm", x + sublayer(kind, at, x, memory))
        return apply(opening, x) if config.norm_first else x

    return stack("decoder", target, stack("encoder", source)) @ table.T


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_logits_loss_and_gradients_follow_the_formulas(changes):
    model = small(**changes)
    weights = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    expected = torch.cat(
        [
            plain_logits(weights, model.config, s[s != 0], F.pad(t[t >= 0], (1, -1), value=1))
            for s, t in zip(SOURCE, LABELS, strict=True)
        ]
    )
    loss = F.cross_entropy(expected, LABELS[LABELS >= 0], label_smoothing=0.1)
    loss.backward()

    with ff.use_backend("cpu"), ff.trace() as calls:
        trained = model(SOURCE, SOURCE != 0, labels=LABELS, label_smoothing=0.1)
    trained.loss.backward()
    ops = {"packed_attention", "add_layer_norm", "feed_forward", "linear_cross_entropy"}
    assert {call.op for call in calls} == ops | ({model.config.positions} & {"rotary"})
    assert trained.logits is None
    assert trained.loss is trained["loss"] is trained[0]
    assert trained.loss.item() == pytest.approx(loss.item(), abs=1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[name].grad.float(), msg=name)
    logits = model.eval()(SOURCE, SOURCE != 0, labels=LABELS).logits
    torch.testing.assert_close(logits[LABELS >= 0], expected.float())
    assert not logits[LABELS < 0].any()


def test_padding_may_be_anywhere():
    model = small().eval()
    expected = model(torch.tensor([[5, 6, 2]]), decoder_input_ids=torch.tensor([[1, 7]])).logits
    source, target = torch.tensor([[0, 5, 0, 6, 2]]), torch.tensor([[0, 1, 7]])
    logits = model(source, source != 0, target, target != 0).logits
    torch.testing.assert_close(logits[:, 1:], expected)


def test_an_ignored_label_inside_a_row_keeps_later_positions():
    model, labels = small().eval(), torch.tensor([[7, -100, 8, 2]])
    logits = model(SOURCE[:1], decoder_input_ids=torch.tensor([[1, 7, 0, 8]])).logits
    loss = model(SOURCE[:1], labels=labels).loss
    torch.testing.assert_close(loss, F.cross_entropy(logits[0], labels[0]))


def test_positions_have_no_limit():
    wave = sinusoids(torch.tensor([100_000]), 5)[0]
    assert wave[:2].tolist() == pytest.approx([math.sin(1e5), math.cos(1e5)], abs=1e-5)
    source = torch.full((1, 6000), 5)
    assert small(num_encoder_layers=1)(source, labels=LABELS[:1]).loss.isfinite()


def test_attention_weights():
    model, real, known = small().eval(), SOURCE != 0, LABELS >= 0
    out = model(SOURCE, real, labels=LABELS, output_attentions=True)
    torch.testing.assert_close(out.logits, model(SOURCE, real, labels=LABELS).logits)
    for layers, queries, keys in (
        (out.encoder_attentions, real, real),
        (out.decoder_attentions, known, known),
        (out.cross_attentions, known, real),
    ):
        assert len(layers) == 2
        for weights in layers:
            torch.testing.assert_close(weights.sum(3), queries[:, None].expand(-1, 2, -1).float())
            assert not weights.masked_select(~keys[:, None, None]).any()
    assert not out.decoder_attentions[0].triu(1).any()


@pytest.mark.parametrize("kind", ["dropout", "attention_dropout", "activation_dropout"])
def test_each_dropout_acts_in_training_only(kind):
    model = small(**{kind: 0.5})
    first, second = (model(SOURCE, labels=LABELS).loss for _ in range(2))
    assert first != second
    assert model.eval()(SOURCE, labels=LABELS).loss == small()(SOURCE, labels=LABELS).loss


def test_embeddings_are_dropped():
    model, seen = small(dropout=0.5), []
    model.encoder.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(SOURCE, labels=LABELS)
    assert 0.35 < (seen[0] == 0).float().mean() < 0.65


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast(half, norm_first):
    model = small(norm_first=norm_first)
    with torch.autocast("cpu", half):
        loss = model(SOURCE, labels=LABELS).loss
        assert model.generate(SOURCE, num_beams=2, max_new_tokens=3).shape[0] == 3
    loss.backward()
    assert loss.item() == pytest.approx(model(SOURCE, labels=LABELS).loss.item(), rel=0.02)
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


@pytest.mark.parametrize(("name", "millions"), [("tiny", 2.1), ("base", 63.1), ("big", 214.2)])
def test_presets(name, millions):
    with torch.device("meta"):
        model = Transformer(TransformerConfig.preset(name))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nhead": 3}, "must divide d_model"),
        ({"dropout": 1.5}, "dropout must be in"),
        ({"num_decoder_layers": 0}, "num_decoder_layers must be a positive"),
        ({"eos_token_id": 11}, "eos_token_id must be a token"),
    ],
)
def test_bad_configurations(changes, message):
    with pytest.raises(ValueError, match=message):
        small(**changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_ids": SOURCE[0]}, ValueError, r"input_ids must be \[batch, length\]"),
        ({"input_ids": SOURCE.float()}, TypeError, "input_ids must hold integer"),
        ({"input_ids": SOURCE + 2}, IndexError, "input_ids holds 11"),
        ({"input_ids": SOURCE[:2]}, ValueError, "2 sources cannot have 3 targets"),
        ({"attention_mask": LABELS}, ValueError, "attention_mask"),
        ({"labels": LABELS - 1}, IndexError, "labels holds -101"),
        ({"labels": None}, ValueError, "decoder_input_ids or labels"),
        ({"decoder_input_ids": SOURCE}, ValueError, "labels"),
    ],
)
def test_bad_calls(changes, error, message):
    with pytest.raises(error, match=message):
        small()(**{"input_ids": SOURCE, "labels": LABELS} | changes)


def test_saving_and_loading(tmp_path):
    model = small(norm_first=True, dropout=0.1).eval()
    small(seed=1, d_model=8).save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "model")
    assert {path.name for path in tmp_path.glob("*/*")} == {"config.json", "model.safetensors"}
    loaded = Transformer.from_pretrained(tmp_path / "model")
    assert loaded.config == model.config
    assert loaded(SOURCE, labels=LABELS).loss == model(SOURCE, labels=LABELS).loss
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert Transformer.from_pretrained(tmp_path / "model", dropout=0.3).config.dropout == 0.3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"model_type": "bert"}, "'bert' model"),
        ({"num_encoder_layers": 3}, "does not fit its configuration"),
        ({"colour": 1}, "colour"),
    ],
)
def test_foreign_folders_are_refused(tmp_path, changes, message):
    small().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        Transformer.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name):
    small().save_pretrained(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        Transformer.from_pretrained(tmp_path)


def test_format_version_1_keeps_its_names(tmp_path):
    """Written here as the first release wrote it, so that a renamed weight cannot pass."""
    save_file = pytest.importorskip("safetensors.torch").save_file
    shared = {"self_qkv": (12, 4), "self_out": (4, 4), "expand": (6, 4), "contract": (4, 6)}
    shared |= {"self_norm": (4,), "feed_forward_norm": (4,)}
    cross = {"query": (4, 4), "key_value": (8, 4), "out": (4, 4), "norm": (4,)}
    shapes = {f"{s}.layers.0.{n}": v for s in ("encoder", "decoder") for n, v in shared.items()}
    shapes |= {f"decoder.layers.0.cross_{name}": shape for name, shape in cross.items()}
    shapes |= {"encoder.input_norm": (4,), "decoder.input_norm": (4,)}
    weights = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    weights["embedding.weight"] = torch.randn(9, 4)
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        """{"format_version": 1, "model_type": "fastformer-transformer", "vocab_size": 9,
        "d_model": 4, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1,
        "dim_feedforward": 6, "dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0,
        "norm_first": true, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}"""
    )
    loaded = Transformer.from_pretrained(tmp_path)
    assert isinstance(loaded.encoder.input_norm, nn.LayerNorm)
    torch.testing.assert_close(dict(loaded.state_dict()), weights, rtol=0, atol=0)
