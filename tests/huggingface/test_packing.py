import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from tests.huggingface.models import (
    VOCABULARY,
    WIDTH,
    batch,
    build,
    enable_checkpointing,
    transformers,
)
from tests.nn.twins import accelerated, assert_near, assert_twins, ops, real_tokens

pytestmark = pytest.mark.filterwarnings("error:skip_padding has no effect")

REAL = 15  # tokens in `batch()`, of 21


def twins(kind, head="", attention="sdpa", **settings):
    stock = build(kind, head, attention, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keeps its own attention")
        return accelerated(stock, skip_padding=True), stock


def labelled(side="right"):
    inputs, real = batch(side)
    return inputs | {"labels": inputs["input_ids"].where(real, -100)}, real


def tokens_seen(model):
    """A list that gains how many tokens the last layer of each stack gets, at each call."""
    seen = []
    for stack in [m for m in model.modules() if isinstance(m, nn.ModuleList)]:
        if type(stack[-1]).__name__.endswith(("Layer", "Block")):
            stack[-1].register_forward_pre_hook(
                lambda _, args: seen.append(args[0].shape[:2].numel())
            )
    return seen


def runs_padded(reason):
    return pytest.warns(UserWarning, match=f"skip_padding has no effect.*{reason}")


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("kind", ["modernbert", "gpt2", "mistral", "mpnet", "deberta-v2"])
def test_real_positions_match(kind, side):
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 32}
    settings = relative | {"share_att_key": True} if kind == "deberta-v2" else {}
    own_attention = kind in ("mpnet", "deberta-v2")
    fused, stock = twins(kind, attention="eager" if own_attention else "sdpa", **settings)
    (inputs, real), seen = batch(side), tokens_seen(fused)
    assert_twins(fused, stock, lambda m: m(**inputs)[0][real])
    assert seen == [REAL] if side == "right" else REAL < seen[0] <= 21 - (not own_attention)


@pytest.mark.parametrize(("kind", "attention", "calls"), [("t5", "sdpa", 6), ("mpnet", "eager", 2)])
def test_relative_positions_reach_the_packed_kernel(kind, attention, calls):
    fused, stock = twins(kind, "ForSeq2SeqLM" if kind == "t5" else "ForMaskedLM", attention)
    real = real_tokens(lengths=(150, 3, 40))  # farther than the last bucket
    ids = torch.randint(3, VOCABULARY, real.shape).where(real, 1)
    counts = assert_twins(fused, stock, lambda m: m(ids, real, labels=ids.where(real, -100)).loss)
    assert (counts["packed_attention"], counts["attention"]) == (calls, 0)


def test_positions_given_for_each_row():
    (fused, stock), (inputs, real) = twins("llama"), batch()
    inputs["position_ids"] = torch.randint(30, real.shape)
    assert assert_twins(fused, stock, lambda m: m(**inputs)[0][real])["packed_attention"] == 2


@pytest.mark.parametrize("blocked", [-1e4, -1e9, torch.finfo().min, -torch.inf, False])
@pytest.mark.parametrize(("kind", "rows"), [("bert", 1), ("electra", 7), ("llama", 7)])
def test_padding_written_as_a_large_number(kind, rows, blocked):
    (fused, stock), (inputs, real) = twins(kind), batch()
    mask = real[:, None, None].repeat(1, 1, rows, 1)
    mask = mask.tril() if kind == "llama" else mask
    inputs["attention_mask"] = mask if blocked is False else torch.where(mask, 0, blocked)
    assert assert_twins(fused, stock, lambda m: m(**inputs)[0][real])["packed_attention"] == 2


class TestLosses:
    @pytest.mark.parametrize("attention", ["sdpa", "eager"])
    @pytest.mark.parametrize("side", ["right", "left", "holes"])
    @pytest.mark.parametrize("padding_is_labelled", [False, True])
    def test_a_loss_that_reads_padding_keeps_its_value(self, padding_is_labelled, side, attention):
        (fused, stock), (inputs, _) = twins("mistral", "ForCausalLM", attention), labelled(side)
        if padding_is_labelled:
            inputs["labels"][1] = inputs["input_ids"][1]
        assert_twins(fused, stock, lambda m: m(**inputs).loss)

    def test_eagers_value_survives_without_the_flag_and_in_a_copy(self):
        stock, (inputs, _) = build("llama", "ForCausalLM", "eager"), labelled("left")
        assert_twins(copy.deepcopy(accelerated(stock)), stock, lambda m: m(**inputs).loss)

    def test_a_shifted_loss_outside_the_model(self):
        (fused, stock), (inputs, _) = twins("gpt2", "ForCausalLM"), labelled("left")
        target, seen = inputs.pop("labels")[:, 1:], tokens_seen(fused)
        assert_twins(fused, stock, lambda m: F.cross_entropy(m(**inputs).logits[:, :-1].mT, target))
        assert seen == [REAL + 2]

    def test_labels_stand_in_for_a_decoders_mask_in_training_alone(self):
        (fused, stock), (inputs, _) = twins("llama", "ForCausalLM"), labelled()
        del inputs["attention_mask"]
        inputs["labels"][:, :2] = -100  # a prompt
        seen = tokens_seen(fused)
        assert_twins(fused, stock, lambda m: m(**inputs).loss)
        assert_twins(fused.eval(), stock.eval(), lambda m: m(**inputs, use_cache=False).logits)
        assert seen == [REAL, 21]

    @pytest.mark.parametrize("masks", ["none", "encoder", "both", "both, left"])
    @pytest.mark.parametrize("kind", ["bart", "t5"])
    def test_an_encoder_decoder(self, kind, masks):
        (fused, stock), (inputs, _) = twins(kind, "ForSeq2SeqLM"), batch()
        real = real_tokens(
            "left" if "left" in masks else "right", (2, 7, 4)
        )  # as long as the input
        inputs["labels"] = torch.randint(3, VOCABULARY, real.shape).where(real, -100)
        if masks == "none":
            del inputs["attention_mask"]
        elif masks != "encoder":
            inputs["decoder_attention_mask"] = real.long()
        seen = tokens_seen(fused)
        assert_twins(fused, stock, lambda m: m(**inputs).loss)
        assert seen == [21 if masks == "none" else REAL, 13]

    def test_a_decoder_with_no_padding_projects_the_real_memory_alone(self):
        (fused, stock), (inputs, _), rows = twins("t5", "ForSeq2SeqLM"), batch(), []
        keys = fused.decoder.block[0].layer[1].EncDecAttention.k
        keys.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:2]))
        inputs["labels"] = torch.randint(3, VOCABULARY, (3, 2))
        assert_twins(fused, stock, lambda m: m(**inputs).logits)
        assert rows == [(1, REAL)]

    @pytest.mark.parametrize("masked", [False, True])
    def test_the_balance_of_experts(self, masked):
        fused, stock = twins("mixtral", "ForCausalLM", output_router_logits=True)
        (inputs, _), seen = labelled(), tokens_seen(fused)
        if not masked:
            del inputs["attention_mask"]
        assert_twins(fused, stock, lambda m: m(**inputs).aux_loss)
        assert seen == [REAL if masked else 21]


class TestHeads:
    @pytest.mark.parametrize("side", ["right", "left"])
    @pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert", "llama"])
    def test_classifiers(self, kind, side):
        (fused, stock), (inputs, _) = twins(kind, "ForSequenceClassification"), batch(side)
        seen = tokens_seen(fused)
        assert_twins(fused, stock, lambda m: m(**inputs).logits)
        assert seen == [REAL + 2 * (side == "left")]

    def test_a_classifier_that_does_not_know_the_padding_token(self):
        (fused, stock), (inputs, real) = twins("llama", "ForSequenceClassification"), batch()
        fused(**inputs)
        inputs["input_ids"][~real] = 9
        assert_twins(fused, stock, lambda m: m(**inputs).logits)

    @pytest.mark.parametrize("kind", ["bart", "t5"])
    def test_a_classifier_that_looks_for_the_end_token(self, kind):
        (fused, stock), (inputs, real) = twins(kind, "ForSequenceClassification"), batch()
        inputs["input_ids"][range(3), real.sum(1) - 1] = 2
        seen = tokens_seen(fused)
        assert_twins(fused, stock, lambda m: m(**inputs).logits)
        assert seen == [REAL, 21]

    def test_multiple_choice(self):
        (fused, stock), (inputs, _) = twins("bert", "ForMultipleChoice"), batch("left")
        inputs = {name: torch.stack([value, value.flip(0)]) for name, value in inputs.items()}
        seen = tokens_seen(fused)
        assert_twins(fused, stock, lambda m: m(**inputs, labels=torch.tensor([2, 0])).loss)
        assert seen == [2 * (REAL + 2)]

    def test_a_head_that_averages_the_padding_too(self):
        class Averaging(transformers.BertModel):
            def forward(self, input_ids, attention_mask):
                return super().forward(input_ids, attention_mask)[0].mean(1)

        stock, (inputs, _) = build("bert"), batch()
        stock.__class__ = Averaging
        with runs_padded("outputs depend on padded positions"):
            assert_twins(accelerated(stock, skip_padding=True), stock, lambda m: m(**inputs))

    @pytest.mark.parametrize("kind", ["distilbert", "modernbert", "llama"])
    def test_a_span_head_gives_the_loss_of_the_unpadded_examples(self, kind):
        (fused, stock), (inputs, real) = twins(kind, "ForQuestionAnswering"), batch()
        ends = {
            "start_positions": torch.tensor([5, 1, 6]),
            "end_positions": torch.tensor([6, 2, 9]),
        }

        def loss(model):
            if model is fused:
                return model(**inputs, **ends, return_dict=False)[0]
            rows = (  # the last example's answer lies outside it
                model(inputs["input_ids"][i, real[i]][None], **{k: v[[i]] for k, v in ends.items()})
                for i in range(2)
            )
            return sum(row.loss for row in rows) / 2

        assert_twins(fused, stock, loss)
        outputs = fused(**inputs)
        for logits in (outputs.start_logits, outputs.end_logits):
            assert not logits.softmax(1)[~real].any()


class TestCaches:
    @pytest.mark.parametrize("kind", ["llama", "bart"])
    def test_generation_is_stock(self, kind):
        fused, stock = twins(kind, "ForSeq2SeqLM" if kind == "bart" else "ForCausalLM")
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        inputs = batch("left")[0] | options
        assert_near(*(torch.stack(m.eval().generate(**inputs).logits) for m in (fused, stock)))

    @pytest.mark.parametrize("training", [False, True])
    def test_a_cache_is_filled_as_stock_fills_it(self, training):
        (fused, stock), (inputs, _) = twins("llama"), batch()
        inputs["use_cache"] = training or None
        assert_near(*(m.train(training)(**inputs)[1].layers[1].keys for m in (fused, stock)))


class TestProof:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_weakest_leak_is_found_in_any_precision_and_told_once(self, dtype):
        class Shifted(nn.Sequential):
            def forward(self, x):
                return super().forward(x) + 0 * x.roll(1, 1)  # as an adapter starts

        (fused, _), (inputs, _) = twins("llama"), batch()
        fused.to(dtype)(**inputs)
        fused.layers[1].mlp, seen = Shifted(fused.layers[1].mlp), tokens_seen(fused)
        with runs_padded("LlamaDecoderLayer mixes tokens outside attention"):
            fused(**inputs)
        fused(**inputs)
        assert seen == [21, 21]

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("kind", ["mixtral", "modernbert"])
    def test_a_deep_model_passes_in_half_precision(self, kind, dtype):
        fused, _ = twins(kind, num_hidden_layers=12)
        with ff.trace() as calls:
            fused.to(dtype)(**batch()[0])
        assert ops(calls)["packed_attention"] == 12

    def test_it_leaves_no_trace(self):
        class Counting(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("calls", torch.zeros(()))
                self.seen = 0

            def forward(self, x):
                self.calls += 1
                self.seen += 1
                return x + 0 * torch.rand(())

        fused, (inputs, _), hooked = twins("gpt2", dropout=0.3)[0], batch(), []
        fused.h[0].mlp.act = counting = Counting()
        fused.wte.register_forward_hook(lambda *call: hooked.append(call))
        results = []
        for _ in range(2):
            torch.manual_seed(0)
            results.append(fused(**inputs)[0])
        assert torch.equal(*results)
        assert (counting.calls, counting.seen, len(hooked)) == (2, 2, 2)
        assert all(module.training for module in fused.modules())

    def test_weights_get_gradients_when_it_runs_under_autocast(self):
        fused, _ = twins("llama", "ForCausalLM")
        with torch.autocast("cpu"):
            loss = fused(**labelled()[0]).loss
        loss.backward()
        assert all(parameter.grad.any() for parameter in fused.parameters())

    def test_it_runs_once_for_a_kind_of_call(self, monkeypatch):
        (fused, _), calls = twins("llama"), []
        norm = fused.norm.forward
        monkeypatch.setattr(fused.norm, "forward", lambda x: calls.append(x.shape[:2]) or norm(x))
        for side in ("right", "left", "holes"):
            fused(**batch(side)[0])
        assert calls == [(4, 11)] * 3 + [(3, 7)] * 3

    def test_the_users_own_error_is_raised(self):
        fused, (inputs, _) = twins("llama")[0], batch()
        with runs_padded("trial"), pytest.raises(ValueError, match="exactly one of input_ids"):
            fused(**inputs, inputs_embeds=torch.zeros(3, 7, WIDTH))
        assert isinstance(next(iter(fused.layers)), nn.Module)


class TestOtherTools:
    @pytest.mark.parametrize("mode", ["hooks", "functorch"])
    @pytest.mark.filterwarnings("ignore:Full backward hook")
    def test_opacus_gets_a_gradient_for_each_example(self, mode):
        opacus = pytest.importorskip("opacus")
        (inputs, _), gradients = batch(), []
        with runs_padded("first axis for examples"):
            for model in twins("bert", "ForSequenceClassification"):
                model.bert.embeddings.requires_grad_(False)
                private = opacus.GradSampleModule(model, force_functorch=mode == "functorch")
                private(**inputs, labels=torch.tensor([0, 1, 1])).loss.backward()
                gradients.append(model.bert.encoder.layer[0].output.dense.weight.grad_sample)
        assert gradients[0].shape[0] == 3
        assert_near(*gradients)

    def test_gradients_for_each_example_through_vmap(self):
        (inputs, real), gradients = batch(), []
        for model in twins("llama", attention="eager"):

            def loss(weight, ids, mask, model=model):
                mask = torch.where(mask.expand(1, 1, 7, 7).tril(), 0, -1e9)
                weights = {"layers.0.mlp.up_proj.weight": weight}
                return torch.func.functional_call(model, weights, (ids[None], mask))[0][0, 0].sum()

            each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
            with warnings.catch_warnings() if gradients else runs_padded("under vmap"):
                gradients.append(
                    each(model.layers[0].mlp.up_proj.weight, inputs["input_ids"], real)
                )
        assert_near(*gradients)

    @pytest.mark.filterwarnings("ignore:Full backward hook")
    def test_a_backward_hook_sees_examples_for_as_long_as_it_is_there(self):
        (fused, _), (inputs, _), shapes = twins("llama"), batch(), []
        hook = fused.layers[0].mlp.up_proj.register_full_backward_hook(
            lambda module, inputs, outputs: shapes.append(outputs[0].shape[:2])
        )
        seen = tokens_seen(fused)
        with runs_padded("backward hook on Linear"):
            fused(**inputs)[0].sum().backward()
        hook.remove()
        fused(**inputs)
        assert (shapes, seen) == ([(3, 7)], [21, REAL])

    @pytest.mark.parametrize(
        "edit",
        [
            lambda out: out * torch.tensor([1.0, 2.0, 3.0])[:, None, None],
            lambda out: out - out[:, :1],
            lambda out: out - out.mean(1, keepdim=True),
            lambda out: out[1].mul_(2) is None or None,
            lambda out: out.index_put((batch()[1],), torch.ones(())),
        ],
        ids=["a scale each", "a position", "a mean", "in place", "a mask"],
    )
    def test_a_hook_that_picks_out_examples_or_positions(self, edit):
        (fused, stock), (inputs, _) = twins("llama"), batch()
        for model in (fused, stock):
            model.layers[0].mlp.register_forward_hook(lambda module, args, out: edit(out))
        with runs_padded("a hook on LlamaMLP picks out"):
            assert_twins(fused, stock, lambda m: m(**inputs)[0])

    def test_a_hook_that_treats_all_tokens_alike_sees_them_packed(self):
        (fused, stock), (inputs, real), means = twins("llama"), batch(), []

        def hook(module, args, out):
            means.append(out.detach().abs().mean((0, 1)))
            return out - out[..., :1] * out.norm(dim=-1, keepdim=True)

        for model in (fused, stock):
            model.layers[0].mlp.register_forward_hook(hook)
        assert assert_twins(fused, stock, lambda m: m(**inputs)[0][real])["packed_attention"] == 2
        assert len(means) == 2

    @pytest.mark.parametrize(
        ("method", "options", "refusal"),
        [
            ("LoraConfig", {"target_modules": "all-linear", "init_lora_weights": False}, None),
            ("IA3Config", {"init_ia3_weights": False}, None),
            ("PromptTuningConfig", {"num_virtual_tokens": 2}, None),
            ("PromptEncoderConfig", {"num_virtual_tokens": 2, "encoder_hidden_size": 4}, None),
            ("PrefixTuningConfig", {"num_virtual_tokens": 2}, "extra keys"),
        ],
    )
    @pytest.mark.parametrize(("kind", "task"), [("llama", "CAUSAL_LM"), ("bert", "SEQ_CLS")])
    def test_peft_methods(self, kind, task, method, options, refusal):
        peft = pytest.importorskip("peft")
        head = "ForCausalLM" if kind == "llama" else "ForSequenceClassification"
        config = getattr(peft, method)(task_type=task, **options)
        stock, (inputs, _) = peft.get_peft_model(build(kind, head, "sdpa"), config), labelled()
        if kind == "bert":
            inputs["labels"] = torch.tensor([0, 1, 1])
        fused = accelerated(stock, skip_padding=True)
        with runs_padded(refusal) if refusal else warnings.catch_warnings():
            counts = assert_twins(fused, stock, lambda m: m(**inputs).loss)
        assert counts["packed_attention"] == (0 if refusal else 2)

    def test_an_adapter_for_each_example(self):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(init_lora_weights=False)
        stock, (inputs, real) = peft.get_peft_model(build("bert"), config), batch()
        stock.add_adapter("other", config)
        inputs["adapter_names"] = ["default", "other", "__base__"]
        fused = accelerated(stock.eval(), skip_padding=True)
        with runs_padded("hook of peft"):
            assert_near(fused(**inputs)[0][real], stock(**inputs)[0][real])

    @pytest.mark.parametrize("how", ["reentrant", "not reentrant", "torch's wrapper"])
    @pytest.mark.parametrize("kind", ["t5", "mpnet"])
    def test_checkpointing(self, kind, how):
        head, attention = ("ForSeq2SeqLM", "sdpa") if kind == "t5" else ("ForMaskedLM", "eager")
        (fused, stock), (inputs, _) = twins(kind, head, attention), labelled()
        if how == "torch's wrapper" or kind == "mpnet":
            for model in (fused, stock):
                stack = model.decoder.block if kind == "t5" else model.mpnet.encoder.layer
                stack[1] = checkpoint_wrapper(stack[1])
            inputs |= {"use_cache": False} if kind == "t5" else {}
        else:
            enable_checkpointing(fused, how == "reentrant")
        assert_twins(fused, stock, lambda m: m(**inputs).loss)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_a_model_that_checkpoints_its_layers_by_itself(self, reentrant):
        class Checkpointing(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer

            def forward(self, x, attention_mask, **kwargs):
                for layer in self.layer:
                    x = checkpoint(layer.__call__, x, attention_mask, use_reentrant=reentrant)
                return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(x)

        stock, (inputs, real) = build("electra", attention="sdpa"), batch()
        stock.encoder = Checkpointing(stock.encoder.layer)
        with runs_padded("its own code checkpoints"):
            assert_twins(
                accelerated(stock, skip_padding=True), stock, lambda m: m(**inputs)[0][real]
            )

    @pytest.mark.parametrize("kind", ["llama", "mpnet"])
    def test_hidden_states_are_padded_and_have_gradients(self, kind):
        (inputs, real), found = batch(), []
        for model in twins(kind, attention="eager"):
            outputs = model(**inputs, output_hidden_states=True)
            states = outputs.hidden_states
            gradients = torch.autograd.grad(outputs[0][real].sin().sum(), states)
            found.append(torch.stack([*states, *gradients])[:, real])
        assert_near(*found)

    def test_compiled_layers_are_packed(self):
        (fused, stock), (inputs, real) = twins("llama", num_hidden_layers=1), batch()
        fused.layers[0].compile(fullgraph=True, backend="aot_eager")
        assert assert_twins(fused, stock, lambda m: m(**inputs)[0][real])["packed_attention"] == 1

    def test_a_model_that_is_compiled_as_a_whole_runs_padded(self):
        (fused, stock), (inputs, _) = twins("llama", num_hidden_layers=1), batch()
        fused.compile(fullgraph=True, backend="eager")
        with runs_padded("compile each of its layers"):
            assert_twins(fused, stock, lambda m: m(**inputs, use_cache=False)[0])

    def test_threads_do_not_share_a_call(self):
        fused, stock = (model.eval() for model in twins("modernbert"))
        batches = [batch(side) for side in ("right", "left", "holes")] * 4
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda pair: fused(**pair[0])[0][pair[1]], batches)
        for (inputs, real), result in zip(batches, results, strict=True):
            assert_near(result, stock(**inputs)[0][real])


class TestSwap:
    def test_pickles_and_flags_added_later(self):
        (fused, stock), (inputs, _) = twins("t5", "ForSeq2SeqLM"), labelled()
        fused(**inputs)
        torch.save(ff.accelerate(fused, skip_padding=True, skip_logits=True), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        counts = assert_twins(loaded, stock, lambda m: m(**inputs).loss)
        assert (counts["packed_attention"] > 0, counts["linear_cross_entropy"]) == (True, 1)

    @pytest.mark.parametrize("undo", [ff.accelerate, ff.restore])
    def test_it_can_be_taken_back(self, undo):
        (fused, stock), (inputs, _) = twins("gpt2"), batch()
        fused(**inputs)
        assert_twins(undo(fused), stock, lambda m: m(**inputs)[0])
        if undo is ff.restore:
            assert list(map(type, fused.modules())) == list(map(type, stock.modules()))

    def test_a_replaced_forward_could_hide_labels(self):
        model = build("bert", "ForMaskedLM")
        model.forward = model.forward
        with runs_padded("forward has been replaced"):
            ff.accelerate(model, skip_padding=True)
        assert model.bert(**batch()[0])[0][1, 3:].any()
