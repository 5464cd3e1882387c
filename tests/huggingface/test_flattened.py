import pytest
import torch

import fastformer as ff
from tests.huggingface.models import VOCABULARY, build, enable_checkpointing, transformers
from tests.nn.twins import accelerated, assert_near, assert_same_gradients, assert_twins, ops

EXAMPLES = [torch.arange(3, VOCABULARY)[::step][:n] for step, n in ((1, 7), (2, 2), (3, 6))]


def flattened(offsets):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    inputs = collate([{"input_ids": ids.tolist()} for ids in EXAMPLES])
    del inputs["labels"]
    return inputs


def assert_each_as_on_its_own(fused, stock, inputs):
    with ff.trace() as calls:
        ours = fused(**inputs)[0]
    theirs = torch.cat([stock(ids[None])[0] for ids in EXAMPLES], 1)
    assert_near(ours, theirs)
    for out in (ours, theirs):
        out.sin().sum().backward()
    assert_same_gradients(fused, stock)
    return ops(calls)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2"])
def test_examples_stay_apart_in_a_decoder(kind, offsets, use_cache):
    stock, inputs = build(kind), flattened(offsets) | {"use_cache": use_cache}
    counts = assert_each_as_on_its_own(accelerated(stock), stock, inputs)
    assert (counts["packed_attention"], counts["attention"]) == (2, 0)


@pytest.mark.parametrize("kind", ["bert", "electra", "modernbert"])
def test_offsets_keep_examples_apart_in_an_encoder(kind):
    stock = build(kind)
    counts = assert_each_as_on_its_own(accelerated(stock), stock, flattened(offsets=True))
    assert (counts["packed_attention"], counts["attention"]) == (2, 0)


def test_sinks_and_weights_get_the_dense_mask():
    stock, inputs = build("gpt_oss"), flattened(offsets=True) | {"output_attentions": True}
    fused = accelerated(stock)
    assert_each_as_on_its_own(fused, stock, inputs)
    assert fused(**inputs).attentions[0].shape == (1, 4, 15, 15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock = build("mistral")
    enable_checkpointing(fused := accelerated(stock), reentrant)
    assert_each_as_on_its_own(fused, stock, flattened(offsets=False))


def test_several_rows_of_examples():
    ids = torch.randint(VOCABULARY, (2, 7))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [4, 5, 6, 7, 8, 9, 0]])
    stock, inputs = build("mistral"), {"position_ids": positions, "use_cache": False}
    counts = assert_twins(accelerated(stock), stock, lambda m: m(ids, **inputs)[0])
    assert counts["packed_attention"] == 2


def test_offsets_that_are_edited_in_place_are_read_again():
    stock, inputs = build("llama"), flattened(offsets=True)
    fused, offsets = accelerated(stock), inputs["cu_seq_lens_q"]
    offsets[1] -= 1
    fused(**inputs)
    offsets[1] += 1
    assert_each_as_on_its_own(fused, stock, inputs)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_with_skip_padding_positions_keep_examples_apart_in_an_encoder(kind):
    stock = build(kind)
    fused = accelerated(stock, skip_padding=True)
    counts = assert_each_as_on_its_own(fused, stock, flattened(offsets=False))
    assert (counts["packed_attention"], counts["attention"]) == (2, 0)
