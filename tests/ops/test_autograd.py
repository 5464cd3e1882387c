"""Every op under autograd's modes, autocast, checkpointing and torch.func."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from tests import oracle
from tests.accuracy import Results, assert_accurate, assert_identical, check, noise_like, run
from tests.ops import calls
from tests.ops.examples import EXAMPLES, each_example, total

framework = pytest.mark.framework


def leaves(inputs):
    return [tensor for tensor in inputs if tensor.requires_grad]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.core
@each_example
@pytest.mark.usefixtures("deterministic", "three_threads")
def test_results_are_right_and_repeat_bit_for_bit(backend, example):
    inputs = example.inputs(backend, 20 if backend.simulated else 150)
    first = check(example.function(), example.formula(), *inputs)
    assert_identical(run(example.function(), *inputs), first)


@pytest.mark.large
@pytest.mark.usefixtures("deterministic", "three_threads")
def test_one_head_shared_among_threads_repeats_bit_for_bit(backend):
    inputs, bias = calls.qkv(backend, 1, 1, 600, size=32), backend.randn(600)
    first = calls.check_attention(*inputs, bias=bias)
    for _ in range(3):
        assert_identical(run(ff.attention, *inputs, bias=bias), first)


@each_example
@pytest.mark.usefixtures("deterministic")
def test_backward_twice_gives_equal_gradients(backend, example):
    inputs = example.inputs(backend)
    loss = total(example.function(0.3)(*inputs))
    first = [g.clone() for g in torch.autograd.grad(loss, leaves(inputs), retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(loss, leaves(inputs)), first, rtol=0, atol=0)


@each_example
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_as_accurate_as_training(backend, example, mode):
    with mode():
        inputs = example.inputs(backend, dtype=torch.float16, grad=False)
        check(example.function(), example.formula(), *inputs)


@framework
@each_example
def test_an_input_changed_before_backward_raises(backend, example):
    if backend.name == "reference":
        pytest.skip("the reference saves copies of some inputs")
    inputs = example.inputs(backend)
    loss = total(example.function()(*inputs))
    with torch.no_grad():
        for tensor in leaves(inputs):
            tensor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@framework
@pytest.mark.parametrize("name", ["post-norm", "relu", "gelu", "gated", "mean-loss", "row-losses"])
def test_a_result_may_be_changed_in_place_as_torchs_may(backend, name):
    def halved(function):
        return lambda *inputs: function(*inputs).mul_(0.5)

    example = EXAMPLES[name]
    check(halved(example.function()), halved(example.formula()), *example.inputs(backend))


@framework
@each_example
def test_a_gradient_of_zeros_that_has_no_memory(backend, example):
    """The derivative of `sgn` is such a tensor."""
    inputs = example.inputs(backend)
    out = example.function()(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    assert not any(grad.any() for grad in torch.autograd.grad(out.sgn().sum(), leaves(inputs)))


@framework
@each_example
def test_a_lazily_negated_input(backend, example):
    first, *others = example.inputs(backend, grad=False)
    negated = torch.complex(first, first).conj().imag
    assert negated.is_neg()
    assert_close(example.function()(negated, *others), example.formula()(-first, *others))


@framework
@each_example
def test_second_derivatives_are_right_or_raise(backend, example):
    def second_derivative(function):
        (grad,) = torch.autograd.grad(total(function(*inputs)), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs[0])

    inputs = example.inputs(backend)
    if backend.name == "reference":
        assert_close(second_derivative(example.function()), second_derivative(example.formula()))
    else:
        with pytest.raises(RuntimeError, match=r"second derivatives.*reference"):
            second_derivative(example.function())


@framework
@pytest.mark.kernels
@each_example
def test_forward_mode_raises_and_never_drops_a_tangent(backend, example):
    first, *others = example.inputs(backend, grad=False)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"forward-mode.*reference"):
        example.function()(forward_ad.make_dual(first.clone(), first.clone()), *others)
    with pytest.raises(RuntimeError, match=r"forward-mode.*reference"):
        torch.func.jvp(lambda x: example.function()(x, *others), (first.clone(),), (first.clone(),))


@framework
@each_example
@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
@pytest.mark.usefixtures("deterministic")
def test_checkpointing_recomputes_the_same_mask(backend, example, reentrant):
    def gradients(function):
        torch.manual_seed(0)
        inputs = [t.detach().requires_grad_(t.requires_grad) for t in originals]
        total(function(*inputs)).backward()
        return [tensor.grad for tensor in leaves(inputs)]

    originals, function = example.inputs(backend), example.function(0.5)
    recomputed = gradients(partial(checkpoint, function, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradients(function), rtol=0, atol=0)


@framework
@each_example
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_autocast(backend, example, half):
    autocast = torch.autocast(backend.device.type, half)
    function, formula = autocast(example.function()), autocast(example.formula())
    precision = torch.float32 if example.op.endswith(("norm", "rotary")) else half
    results = check(function, formula, *example.inputs(backend), precision=precision)
    assert all(grad.dtype == torch.float32 for grad in results.grads.values())


@framework
@each_example
@pytest.mark.kernels
def test_autocast_around_backward_alone_changes_nothing(backend, example):
    inputs = example.inputs(backend)
    outputs = example.function()(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    with torch.autocast(backend.device.type, torch.bfloat16):
        grads = torch.autograd.grad(outputs, leaves(inputs), noise_like(outputs))
    results = Results(tuple(out.detach() for out in outputs), dict(enumerate(grads)))
    assert_accurate(results, example.formula(), *inputs)


@framework
def test_a_layer_under_autocast_keeps_its_residual_and_parameters_in_fp32(backend):
    def layer(ops):
        @torch.autocast(backend.device.type, torch.bfloat16)
        def function(x, w1, b1, w2, weight):
            hidden = ops.feed_forward(x, w1, b1, w2, None)
            assert hidden.dtype == torch.bfloat16
            return ops.add_layer_norm(hidden, x, weight, None)

        return function

    def run_layer(ops):
        return run(layer(ops), *inputs, weight)

    inputs, weight = calls.feed_forward_inputs(backend, outputs=24)[:4], backend.randn(24)
    for ours, theirs in zip(run_layer(ff).tensors(), run_layer(oracle).tensors(), strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_grad_scaler_saves_the_gradients_of_rare_classes(backend, reduction):
    """Their probabilities, near 1e-8, are zero in fp16 until they are scaled."""
    input, weight, target = calls.loss_inputs(backend, (16,), 8, 3000)
    bias = backend.tensor([0.0] * 20 + [-15.0] * 2980)
    options = {"target": target % 20, "reduction": reduction}
    optimizer = torch.optim.SGD([weight], lr=0)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=2.0**15)
    with torch.autocast(backend.device.type, torch.float16):
        loss = ff.linear_cross_entropy(input, weight, linear_bias=bias, **options).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)

    wide = {"linear_bias": bias.double(), **options}
    exact = oracle.linear_cross_entropy(input.double(), weight.double(), **wide).mean()
    (expected,) = torch.autograd.grad(exact, weight)
    assert (weight.grad - expected)[20:].norm() < 0.02 * expected[20:].norm()


@framework
@each_example
def test_grad_scaler_sees_an_overflow(backend, example):
    inputs = example.inputs(backend)
    with torch.autocast(backend.device.type, torch.float16):
        loss = total(example.function()(*inputs))
    (grad,) = torch.autograd.grad(loss * float("inf"), inputs[0])
    assert not grad.isfinite().all()


def batched(backend, example):
    """Two entries for the first input, along its last axis, and the other inputs."""
    first, *others = example.inputs(backend, grad=False)
    return torch.stack([first, first.flip(-1)], -1), others


@framework
@each_example
def test_vmap_and_its_backward(backend, example):
    entries, others = batched(backend, example)
    in_dims = (-1, *[None] * len(others))
    function = torch.vmap(example.function(), in_dims)

    def formula(entries, *others):
        results = [example.formula()(entry, *others) for entry in entries.unbind(-1)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(results)

    others = [t.requires_grad_(t.is_floating_point()) for t in others]
    check(function, formula, entries.requires_grad_(), *others)


@framework
@each_example
def test_per_sample_gradients(backend, example):
    def gradient(function):
        return torch.func.grad(lambda *inputs: total(function(*inputs)), argnums=(0, 1))

    entries, others = batched(backend, example)
    actual = torch.vmap(gradient(example.function()), (-1, *[None] * len(others)))(entries, *others)
    for index, entry in enumerate(entries.unbind(-1)):
        assert_close([grad[index] for grad in actual], gradient(example.formula())(entry, *others))


@framework
@each_example
def test_a_pullback_called_after_its_transform(backend, example):
    def pull_back(function):
        loss, pullback = torch.func.vjp(lambda x: total(function(x, *others)), first)
        with torch.no_grad():
            return pullback(torch.ones_like(loss))

    first, *others = example.inputs(backend, grad=False)
    assert_close(pull_back(example.function()), pull_back(example.formula()))


@framework
@each_example
def test_batched_gradients(backend, example):
    def gradients(function):
        out = function(*inputs)
        out = out[0] if isinstance(out, tuple) else out
        directions = torch.stack([torch.ones_like(out), out.detach()])
        return torch.autograd.grad(out, inputs[0], directions, is_grads_batched=True)

    inputs = example.inputs(backend)
    assert_close(gradients(example.function()), gradients(example.formula()))


@framework
def test_jacobian(backend):
    def jacobian(ops):
        return torch.func.jacrev(lambda q: ops.attention(q, key, value, causal=True))(query)

    query, key, value = calls.qkv(backend, 1, 1, 3, size=4, grad=False)
    assert_close(jacobian(ff), jacobian(oracle))


@framework
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_with_dropout(backend, randomness):
    def dropped(x):
        return ff.add_layer_norm(x, None, None, None, dropout_p=0.5, return_sum=True)[1]

    ones = backend.tensor([[1.0] * 100] * 2).requires_grad_()
    out = torch.vmap(dropped, randomness=randomness)(ones)
    assert torch.equal(*out) == (randomness == "same")
    assert torch.equal(torch.autograd.grad(out.sum(), ones)[0], out)


@framework
@pytest.mark.kernels
def test_vmap_over_nothing(backend):
    out = torch.vmap(ff.attention)(*[t[None][:0] for t in calls.qkv(backend, queries=3)])
    assert out.shape == (0, 2, 2, 3, 64)


@framework
@pytest.mark.kernels
def test_learned_slopes_hidden_by_vmap_do_not_lose_their_gradient_silently(backend):
    inputs, slopes = calls.qkv(backend, queries=3), backend.randn(2, 2)
    out = torch.vmap(lambda each: ff.attention(*inputs, alibi_slopes=each))(slopes)
    with pytest.raises(RuntimeError, match="alibi_slopes"):
        out.sum().backward()
