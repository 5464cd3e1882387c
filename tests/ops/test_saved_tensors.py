"""Tensors whose layout or memory changes behind an op's back."""

import pytest
import torch

from tests.accuracy import check
from tests.ops.examples import each_example, total


def reversed_axes(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def spaced_and_unaligned(tensor):
    return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


@each_example
@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        pytest.param(reversed_axes, torch.float32, marks=pytest.mark.large),
        (spaced_and_unaligned, torch.float16),
    ],
)
def test_a_hook_may_give_back_any_layout(backend, example, change, dtype):
    if backend.name == "reference" and example.op == "add_layer_norm":
        pytest.skip("it is torch's layer_norm, whose backward pass assumes the layout")

    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: change(t.detach()), lambda t: t):
            return example.function()(*inputs)

    check(hooked, example.formula(), *example.inputs(backend, dtype=dtype))


def offset_view(tensor):
    view = tensor.new_zeros(tensor.numel() + 8)[8:].view(tensor.shape)
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def shrink(tensor, share):
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * share))


@pytest.mark.framework
@each_example
@pytest.mark.parametrize("share", [0, 0.9])
def test_an_input_whose_storage_is_too_small_raises(backend, example, share):
    for place in range(len(example.inputs(backend))):
        inputs = list(map(offset_view, example.inputs(backend)))
        example.function()(*inputs)  # so that a check of the whole tensor is on record
        shrink(inputs[place], share)
        with pytest.raises(RuntimeError, match="has no memory for its elements"):
            example.function()(*inputs)


@pytest.mark.framework
@pytest.mark.kernels
@each_example
@pytest.mark.parametrize("share", [0, 0.9])
def test_so_does_one_that_shrank_before_the_backward_pass(backend, example, share):
    inputs = list(map(offset_view, example.inputs(backend)))
    loss = total(example.function()(*inputs))
    saved = {"add_layer_norm": 2, "add_rms_norm": 2, "rotary": 1}.get(example.op, 0)
    shrink(inputs[saved], share)
    with pytest.raises(RuntimeError, match="has no memory for its elements"):
        # With a graph, a reduced loss too forms its gradients again from the inputs.
        torch.autograd.grad(loss, inputs[0], create_graph=True)
