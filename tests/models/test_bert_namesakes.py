"""The span and choice heads, and what all heads share with their namesakes."""

import pytest
import torch

import fastformer as ff
from tests.huggingface.models import transformers
from tests.models.berts import SIZES, build, save_with_tokenizer
from tests.models.test_bert import (
    CHOICE,
    KINDS,
    MASKED,
    PRETRAINING,
    SEQUENCE,
    SPAN,
    TOKEN,
    assert_same_gradients,
    batch,
    twins,
)
from tests.nn.twins import assert_near

STARTS, ENDS = torch.tensor([1, 0, 2]), torch.tensor([2, 0, 2])


def labelled(kind):
    inputs = batch(kind)[0]
    if kind == CHOICE:
        pairs = {name: torch.stack((rows, rows.roll(1, 0)), 1) for name, rows in inputs.items()}
        return pairs | {"labels": torch.tensor([1, 0, 1])}
    return inputs | ({"start_positions": STARTS, "end_positions": ENDS} if kind == SPAN else {})


def test_multiple_choice():
    inputs, (ours, theirs) = labelled(CHOICE), twins(CHOICE)
    actual, expected = ours(**inputs), theirs(**inputs)
    assert_near(actual.logits, expected.logits)
    assert_same_gradients(ours, theirs, actual.loss, expected.loss)
    with pytest.raises(ValueError, match=r"input_ids must be \[batch, choices, length\]"):
        ours(inputs["input_ids"][0])


def test_a_span_has_the_loss_of_the_unpadded_rows():
    inputs, (ours, theirs) = labelled(SPAN), twins(SPAN)
    actual, real = ours(**inputs), inputs["attention_mask"].bool()
    alone = [
        theirs(
            **{
                name: t[row : row + 1, keep] if t.dim() == 2 else t[row : row + 1]
                for name, t in inputs.items()
            }
        )
        for row, keep in enumerate(real)
    ]
    for name in ("start_logits", "end_logits"):
        assert_near(actual[name][real], torch.cat([each[name][0] for each in alone]))
        assert not actual[name].softmax(1)[~real].any()
    assert_same_gradients(ours, theirs, actual.loss, sum(each.loss for each in alone) / 3)


def test_a_position_in_the_padding_or_past_it_does_not_count():
    inputs, model = labelled(SPAN), build(SPAN)
    short = int(inputs["attention_mask"].sum(1).argmin())
    others = {name: t[torch.arange(3) != short] for name, t in inputs.items()}
    for outside in (6, 99):
        moved = {name: inputs[name].clone() for name in ("start_positions", "end_positions")}
        for positions in moved.values():
            positions[short] = outside
        assert_near(model(**inputs | moved).loss, model(**others).loss)


@pytest.mark.parametrize("kind", [SPAN, CHOICE, MASKED])
def test_checkpoints_go_both_ways(kind, tmp_path):
    ours = build(kind, num_labels=3).eval()
    ours.save_pretrained(tmp_path / "ours")
    theirs, info = getattr(transformers, kind).from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert not any(info.values())
    theirs.save_pretrained(tmp_path / "theirs")
    back = type(ours).from_pretrained(tmp_path / "theirs")
    for model in (theirs, back):
        torch.testing.assert_close(model.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_position_ids_and_inputs_embeds(rows):
    inputs, (ours, theirs) = batch(TOKEN)[0], twins(TOKEN)
    inputs["position_ids"], ids = torch.randint(16, (rows, 7)), inputs.pop("input_ids")
    losses = [
        m(**inputs, inputs_embeds=2 * m.get_input_embeddings()(ids)).loss for m in (ours, theirs)
    ]
    assert_same_gradients(ours, theirs, *losses)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "exactly one of input_ids and inputs_embeds"),
        ({"inputs_embeds": torch.ones(3, 7, 16)}, "exactly one of"),
        ({"input_ids": None, "inputs_embeds": torch.ones(3, 7, 5)}, "the model's width, 16"),
        ({"position_ids": torch.ones(2, 7).long()}, "position_ids must have the shape"),
        ({"position_ids": torch.full((7,), 16)}, "position_ids holds 16"),
        ({"start_positions": STARTS}, "go together"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, IndexError), match=message):
        build(SPAN)(**batch()[0] | arguments)


@pytest.mark.parametrize("kind", ["BertModel", SEQUENCE, SPAN])
def test_attentions_and_tuples(kind):
    inputs, (ours, theirs) = labelled(kind), twins(kind)
    theirs.set_attn_implementation("eager")
    actual, expected = (
        m(**inputs, output_attentions=True, return_dict=False) for m in (ours, theirs)
    )
    expected = [each for each in expected if each != ()]  # a decoder's cross-attentions
    assert [getattr(t, "shape", None) for t in actual] == [
        getattr(t, "shape", None) for t in expected
    ]
    for got, wanted in zip(actual[-1], expected[-1], strict=True):
        assert_near(got, wanted * inputs["attention_mask"][:, None, :, None])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [12, 30])
def test_resizing_keeps_old_tokens_and_ties(size, tied, tmp_path):
    model, ids = build(MASKED, tie_word_embeddings=tied).eval(), torch.tensor([[2, 5, 11, 3]])
    before = model(ids).logits
    words = model.resize_token_embeddings(size - 1, pad_to_multiple_of=2)
    after = model(ids).logits
    assert_near(after[..., : before.shape[2]], before[..., :size])
    assert after.shape[2] == words.num_embeddings == model.config.vocab_size == size
    assert (model.get_output_embeddings().weight is words.weight) == tied
    assert model.cls.predictions.bias is model.get_output_embeddings().bias
    model.save_pretrained(tmp_path)
    assert_near(transformers.BertForMaskedLM.from_pretrained(tmp_path)(ids).logits, after)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [SEQUENCE, PRETRAINING])
def test_checkpointing_saves_less_for_the_same_gradients(kind, reentrant):
    def step(model):
        saved = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(**inputs).loss
        loss.backward()
        return len(saved), [p.grad for p in model.parameters()]

    inputs, (plain, saving) = batch(kind)[0], (build(kind, hidden_dropout_prob=0.2) for _ in "ab")
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})
    (many, expected), (few, actual) = step(plain), step(saving)
    assert few < many - 10
    torch.testing.assert_close(actual, expected)


def examples(kind):
    inputs = labelled(kind)
    return [{name: t[row] for name, t in inputs.items()} | {"text": "unused"} for row in range(3)]


def trained(model, kind, folder, **options):
    settings = transformers.TrainingArguments(
        folder,
        max_steps=2,
        learning_rate=0.01,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=examples(kind))
    trainer.train()
    return trainer


@pytest.mark.parametrize("kind", [*KINDS[1:], CHOICE, SPAN])
def test_trainer_trains_saves_and_predicts_as_with_its_own(kind, tmp_path):
    pytest.importorskip("accelerate")
    ours, theirs = twins(kind)
    trainer = trained(ours, kind, tmp_path / "ours", gradient_checkpointing=True)
    assert ours.is_gradient_checkpointing
    actual = trainer.predict(examples(kind))
    expected = trained(theirs, kind, tmp_path / "theirs").predict(examples(kind))
    assert type(actual.predictions) is type(expected.predictions)
    if kind != SPAN:  # whose namesake counts the padding
        assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-3)
    trainer.model = again = build(kind)
    trainer._load_from_checkpoint(str(tmp_path / "ours/checkpoint-2"))
    torch.testing.assert_close(again.state_dict(), ours.state_dict())


def test_trainer_takes_a_tokenizer(tmp_path):
    pytest.importorskip("accelerate")
    model = build(SEQUENCE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path))
    rows = [tokenizer(text) | {"label": len(text) % 2} for text in ("good", "the cat sat")]
    settings = transformers.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True)
    trainer = transformers.Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize(
    ("kind", "task", "method"),
    [
        (SEQUENCE, "SEQ_CLS", "lora"),
        (SEQUENCE, "SEQ_CLS", "prompt"),
        (TOKEN, "TOKEN_CLS", "lora"),
        (SPAN, "QUESTION_ANS", "lora"),
    ],
)
def test_peft_tasks(kind, task, method, tmp_path):
    peft = pytest.importorskip("peft")
    inputs, models = labelled(kind), []
    if kind == SPAN:
        del inputs["attention_mask"]
    for model in twins(kind):
        torch.manual_seed(0)
        if method == "lora":
            config = peft.LoraConfig(task_type=task, init_lora_weights=False)
        else:
            config = peft.PromptTuningConfig(task_type=task, num_virtual_tokens=2)
        models.append(peft.get_peft_model(model, config))
    losses = [model(**inputs).loss for model in models]
    assert_near(*losses)
    sum(losses).backward()
    learnt = [{n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in models]
    torch.testing.assert_close(*learnt)
    models[0].save_pretrained(tmp_path)
    assert_near(peft.PeftModel.from_pretrained(build(kind), tmp_path)(**inputs).loss, losses[0])


@pytest.mark.parametrize(("kind", "whole"), [(SPAN, True), (MASKED, False)])
def test_compiled(kind, whole):
    """A mask or labels make sizes depend on values, which breaks the graph there."""
    inputs, plain, model = labelled(kind), build(kind), build(kind)
    if whole:
        del inputs["attention_mask"]
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=whole)
    assert_same_gradients(model, plain, compiled(**inputs).loss, plain(**inputs).loss)


def train_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for kind in (MASKED, SEQUENCE, SPAN):
        halves = [{n: t[rows] for n, t in labelled(kind).items()} for rows in ([0, 1], [1, 2])]
        model, alone = build(kind), build(kind)
        model.gradient_checkpointing_enable()
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # the second step raises if a parameter went unused
            wrapped(**halves[rank]).loss.backward()
            (sum(alone(**half).loss for half in halves) / 2).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))
    torch.distributed.destroy_process_group()


def test_ddp(tmp_path):
    torch.multiprocessing.spawn(train_rank, (tmp_path / "store",), nprocs=2)


def test_a_result_is_a_tree_to_torch():
    result = ff.models.BertModel(ff.models.BertConfig(**SIZES))(torch.ones(1, 2).long())
    doubled = torch.utils._pytree.tree_map(lambda tensor: 2 * tensor, result)
    assert torch.equal(doubled.pooler_output, 2 * result.pooler_output)
