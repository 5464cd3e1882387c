"""The one accuracy rule that every back end meets.

Let e be the largest error of the plain formula run by torch in the dtype under test, against the
same formula in float64, and m = max(1, largest |float64 value|). An output is within 2e + f·m and
a gradient within 3e + f·m, where f is 4e-6 for fp32 and the epsilon of fp16 or bf16. Where a true
gradient is all zero, m is taken over all the call's gradients. Where the plain formula overflows,
it is run in fp32 and rounded.
"""

from typing import NamedTuple

import torch

SEED = 1234  # torch's generator is set to this before each call, so its dropout mask is known


class Results(NamedTuple):
    outputs: tuple
    grads: dict  # by the argument's position or keyword

    def tensors(self):
        return (*self.outputs, *self.grads.values())


def reseed():
    """`torch.manual_seed` formats a stack trace for each kind of GPU that is not in use."""
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(SEED)


def run(function, *args, grad_outputs=None, **options):
    """Forward and backward. Incoming gradients are fixed noise unless given."""
    reseed()
    outputs = function(*args, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    named = dict(enumerate(args)) | options
    leaves = {name: t for name, t in named.items() if torch.is_tensor(t) and t.requires_grad}
    grads = ()
    if leaves:
        grad_outputs = grad_outputs or noise_like(outputs)
        grad_outputs = [g.to(out.dtype) for g, out in zip(grad_outputs, outputs, strict=True)]
        before = [_bits(grad) for grad in grad_outputs]
        used = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
        roots, incoming = zip(*used, strict=True)
        grads = torch.autograd.grad(roots, list(leaves.values()), incoming)
        _assert_unchanged(grad_outputs, before, "an incoming gradient")
    return Results(tuple(out.detach() for out in outputs), dict(zip(leaves, grads, strict=True)))


def noise_like(outputs):
    generator = torch.Generator().manual_seed(SEED)
    return [torch.randn(out.shape, generator=generator).to(out) for out in outputs]


def check(function, formula, *args, grad_outputs=None, precision=None, **options):
    """Assert the rule for a call's outputs and gradients, and that it writes to no input.

    The dtype under test is the first output's, unless `precision` names it.
    """
    inputs = [t for t in (*args, *options.values()) if torch.is_tensor(t)]
    before = [_bits(t) for t in inputs]
    actual = run(function, *args, grad_outputs=grad_outputs, **options)
    _assert_unchanged(inputs, before, "an input")
    assert_accurate(
        actual, formula, *args, grad_outputs=grad_outputs, precision=precision, **options
    )
    return actual


def assert_accurate(actual, formula, *args, grad_outputs=None, precision=None, **options):
    """Assert the rule for `Results` that were obtained some other way."""
    grad_outputs = grad_outputs or noise_like(actual.outputs)

    def run_formula(dtype):
        converted = {name: _copy(value, dtype) for name, value in options.items()}
        return run(
            formula, *[_copy(a, dtype) for a in args], grad_outputs=grad_outputs, **converted
        )

    exact, plain = run_formula(torch.float64), run_formula(None)
    baseline = plain.tensors()
    if not all(t.isfinite().all() for t in baseline):
        pairs = zip(run_formula(torch.float32).tensors(), baseline, strict=True)
        baseline = [wide.to(narrow.dtype) for wide, narrow in pairs]

    names = [f"output {index}" for index in range(len(exact.outputs))]
    names += [f"the gradient of argument {name}" for name in exact.grads]
    largest_gradient = max(map(_largest, exact.grads.values()), default=0)
    call_floor = _floor(precision or actual.outputs[0].dtype)
    rows = zip(names, actual.tensors(), exact.tensors(), baseline, strict=True)
    for index, (name, ours, truth, theirs) in enumerate(rows):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        assert truth.isfinite().all(), f"the oracle cannot judge {name}"
        assert theirs.isfinite().all(), f"the plain formula sets no bound for {name}"
        is_gradient = index >= len(exact.outputs)
        magnitude = _largest(truth) or (largest_gradient if is_gradient else 0)
        bound = (3 if is_gradient else 2) * _largest(theirs.double() - truth)
        bound += max(call_floor, _floor(ours.dtype)) * max(1, magnitude)
        error = (ours.double() - truth).abs()
        wrong = ~(error <= bound)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name} {list(ours.shape)} is off by {_largest(error):.3g}, above the bound of "
                f"{bound:.3g}, in {int(wrong.sum())} places; at {list(first)} it is "
                f"{float(ours[first]):.7g}, not {float(truth[first]):.7g}"
            )


def assert_identical(first, second):
    for ours, theirs in zip(first.tensors(), second.tensors(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _floor(dtype):
    return {torch.float64: 1e-12, torch.float32: 4e-6}.get(dtype) or torch.finfo(dtype).eps


def _largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _copy(value, dtype):
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    copy = value.detach().to(dtype or value.dtype, memory_format=torch.contiguous_format, copy=True)
    return copy.requires_grad_(value.requires_grad)


def _bits(tensor):
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copy.as_strided((copy.numel(),), (1,)).view(torch.uint8)


def _assert_unchanged(tensors, before, what):
    for tensor, bits in zip(tensors, before, strict=True):
        assert tensor.is_meta or torch.equal(_bits(tensor), bits), (
            f"{what} {list(tensor.shape)} was written to"
        )
