import pytest
import torch
from torch.testing import assert_close

from fastformer.flash_attn import bert_padding

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("mask", [MASK, MASK.bool(), MASK.float()], ids=["int", "bool", "float"])
def test_padding_goes_and_comes_back_as_zeros(mask):
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[MASK.bool()])
    assert_close(indices, torch.tensor([0, 1, 9, 10, 11]))
    assert_close(offsets, torch.tensor([0, 2, 2, 5], dtype=torch.int32))
    assert_close(used, torch.tensor([2, 0, 3], dtype=torch.int32))
    assert (longest, type(longest)) == (3, int)

    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * MASK[..., None, None])
    padded.backward(x.detach())
    assert torch.equal(x.grad, padded)


def test_unused_slots_are_kept_and_not_counted():
    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    tokens, _, offsets, _, used = bert_padding.unpad_input(
        torch.arange(12).view(3, 4), MASK, unused
    )
    assert tokens.tolist() == [0, 1, 2, 4, 9, 10, 11]
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 4, 7], [2, 0, 3])


def test_rows_of_several_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0], [1, 1, 0, 0]])
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(12).view(3, 4, 1), lengths
    )
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 2, 3, 7, 8, 9], torch.int32, 4)


def test_both_results_of_the_residual_form_carry_gradients():
    x = torch.ones(3, 2, requires_grad=True)
    chosen, whole = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (chosen.sum() + whole.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 1, 2]


def test_a_mask_of_another_shape_is_named():
    with pytest.raises(ValueError, match=r"attention_mask must be \[batch, length\]"):
        bert_padding.unpad_input(torch.ones(4, 3, 2), MASK)
