"""`linear_cross_entropy` against the oracle."""

import math

import pytest
import torch

import fastformer as ff
from fastformer.backends.choice import kernels
from fastformer.ops import chunked_loss
from tests import layouts, oracle
from tests.accuracy import check, run
from tests.ops.calls import cases, check_loss, loss_inputs

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture
def chunks_of_eight(monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK_LOGITS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(chunked_loss, "FEWEST_CHUNK_ROWS", 8)


def class_weights(backend, classes=131, dtype=torch.float32):
    return backend.randn(classes, dtype=dtype, grad=False).abs() + 0.25


@pytest.mark.core
@each_reduction
@pytest.mark.usefixtures("chunks_of_eight")
def test_every_option_over_several_chunks(backend, dtype, reduction):
    input, linear_weight, target = loss_inputs(backend, (3, 9), dtype=dtype)
    target[:, ::4] = -100
    options = {
        "linear_bias": backend.randn(131, dtype=dtype),
        "weight": class_weights(backend, dtype=dtype),
        "label_smoothing": 0.1,
    }
    check_loss(input, linear_weight, target, reduction=reduction, **options)


@each_reduction
@pytest.mark.usefixtures("chunks_of_eight")
def test_a_soft_cap_over_several_chunks(backend, dtype, reduction):
    input, linear_weight, target = loss_inputs(backend, (3, 9), dtype=dtype)
    target[:, ::4] = -100
    options = {"linear_bias": backend.randn(131, dtype=dtype, std=3), "label_smoothing": 0.1}
    check_loss(input, linear_weight, target, reduction=reduction, softcap=2.0, **options)


@pytest.mark.parametrize(
    ("name", "wrong", "error"),
    [("softcap", 0, ValueError), ("softcap", "30", TypeError), ("options", {}, TypeError)],
)
def test_a_wrong_cap_or_options_are_named(backend, name, wrong, error):
    with pytest.raises(error, match=f"^{name} must be"):
        ff.linear_cross_entropy(*loss_inputs(backend, (3,)), **{name: wrong})


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="an older torch")
def test_torchs_options_change_nothing(backend):
    inputs, options = loss_inputs(backend, (9,)), torch.nn.LinearCrossEntropyOptions()
    loss = ff.linear_cross_entropy(*inputs, options=options)
    assert torch.equal(loss, ff.linear_cross_entropy(*inputs))


OPTIONS = {
    "saturated-cap": lambda b: {"linear_bias": b.randn(131, std=300), "softcap": 30.0},
    "plain": lambda b: {},
    "bias": lambda b: {"linear_bias": b.randn(131)},
    "class-weights": lambda b: {"weight": class_weights(b)},
    "some-weights-zero": lambda b: {"weight": b.mask(131).float()},
    "smoothing": lambda b: {"label_smoothing": 0.1},
    "smoothing-of-one": lambda b: {"label_smoothing": 1.0},
    "huge-logits": lambda b: {"linear_bias": b.randn(131, std=300), "label_smoothing": 0.1},
    "logits-far-below-zero": lambda b: {"linear_bias": b.randn(131, mean=-200)},
}


@each_reduction
@pytest.mark.parametrize("options", cases(OPTIONS, core=["plain"]))
def test_options(backend, options, reduction):
    check_loss(*loss_inputs(backend, (5,)), reduction=reduction, **options(backend))


@pytest.mark.parametrize(
    "classes",
    cases({str(c): c for c in (1, 2, 15, 64, 1025, 4096, 9001, 50257)}, ["9001"], ["50257"]),
)
def test_class_counts(backend, dtype, classes):
    input, linear_weight, target = loss_inputs(backend, (4,), 8, classes, dtype=dtype)
    target[:2] = backend.tensor([0, classes - 1])
    check_loss(input, linear_weight, target, label_smoothing=0.1)


@pytest.mark.large
@pytest.mark.usefixtures("three_threads")
def test_many_rows(backend, dtype):
    check_loss(*loss_inputs(backend, (700,), 32, 300, dtype=dtype), label_smoothing=0.1)


@each_reduction
@pytest.mark.parametrize("ignore_index", [0, 130, -1, 2**40])
def test_ignore_index(backend, ignore_index, reduction):
    input, linear_weight, target = loss_inputs(backend)
    target[::3] = ignore_index
    check_loss(input, linear_weight, target, ignore_index=ignore_index, reduction=reduction)


@each_reduction
@pytest.mark.parametrize("rows", [0, 5])
def test_every_target_ignored(backend, rows, reduction):
    input, linear_weight, target = loss_inputs(backend, (rows,))
    target.fill_(-100)
    options = {"linear_bias": backend.randn(131), "reduction": reduction}
    results = run(ff.linear_cross_entropy, input, linear_weight, target, **options)
    expected = oracle.linear_cross_entropy(input, linear_weight, target, **options)
    assert bool(expected.isnan().any()) == (reduction == "mean")
    torch.testing.assert_close(results.outputs[0], expected, equal_nan=True)
    assert not any(grad.any() for grad in results.grads.values())


@pytest.mark.parametrize("bad", [131, -1, 2**32, -(2**40)])
def test_a_target_out_of_range(backend, bad):
    input, linear_weight, target = loss_inputs(backend)
    target[3] = bad
    if backend.device.type == "cpu":
        with pytest.raises(IndexError, match=f"[Tt]arget {bad} is out of bounds"):
            ff.linear_cross_entropy(input, linear_weight, target)
    else:
        assert ff.linear_cross_entropy(input, linear_weight, target).isnan()


def test_classes_banned_by_a_bias_of_minus_infinity(backend):
    input, linear_weight, target = loss_inputs(backend, classes=1100)
    bias = backend.tensor([-math.inf] * 1050 + [0.0] * 50)
    check_loss(input, linear_weight, target % 50 + 1050, linear_bias=bias.requires_grad_())


def test_nan_reaches_the_loss_of_its_row(backend):
    input, linear_weight, target = loss_inputs(backend, (3,), grad=False)
    input[1, 0] = math.nan
    losses = ff.linear_cross_entropy(input, linear_weight, target, reduction="none")
    assert losses.isnan().tolist() == [False, True, False]


@each_reduction
@pytest.mark.parametrize("wanted", ["input", "linear_weight", "linear_bias"])
def test_only_one_input_needs_a_gradient(backend, wanted, reduction):
    input, linear_weight, target = loss_inputs(backend, grad=False)
    target[0] = -100
    bias = backend.randn(131, grad=False)
    inputs = {"input": input, "linear_weight": linear_weight, "linear_bias": bias}
    inputs[wanted].requires_grad_()
    check_loss(**inputs, target=target, reduction=reduction)


def test_tied_weights(backend):
    def tied(function):
        return lambda table, target, tokens: function(table[tokens], table, target)

    _, table, target = loss_inputs(backend)
    tokens = backend.randint(131, 19)
    check(tied(ff.linear_cross_entropy), tied(oracle.linear_cross_entropy), table, target, tokens)


@pytest.mark.parametrize("layout", layouts.UNUSUAL)
def test_unusual_strides(backend, layout):
    options = {"linear_bias": layout(backend.randn(131)), "weight": layout(class_weights(backend))}
    grad = layout(backend.randn(2, 5, grad=False))
    inputs = map(layout, loss_inputs(backend, (2, 5)))
    check_loss(*inputs, **options, reduction="none", grad_outputs=[grad])


@each_reduction
def test_one_unbatched_row(backend, reduction):
    check_loss(*loss_inputs(backend, ()), reduction=reduction)


@pytest.mark.kernels
@pytest.mark.usefixtures("chunks_of_eight")
@pytest.mark.parametrize(("reduction", "passes"), [("mean", 1), ("sum", 1), ("none", 2)])
def test_only_counted_rows_are_projected_a_chunk_at_a_time(backend, monkeypatch, reduction, passes):
    backend_class, seen = type(kernels(backend.name)), []
    make_plan = backend_class.plan

    def counting(self, request):
        plan = make_plan(self, request)
        forward = plan.forward
        plan.forward = lambda logits, *rest: seen.append(len(logits)) or forward(logits, *rest)
        return plan

    monkeypatch.setattr(backend_class, "plan", counting)
    input, linear_weight, target = loss_inputs(backend, (40,))
    target[::2] = -100
    run(ff.linear_cross_entropy, input, linear_weight, target, reduction=reduction)
    assert max(seen) <= 8
    assert sum(seen) == 20 * passes


@pytest.mark.kernels
@each_reduction
def test_targets_are_counted_once_a_call(backend, monkeypatch, reduction):
    """Counting is what synchronises on a GPU."""
    count_rows, counts = chunked_loss.ProjectedLoss.count_rows, []

    def recording(job):
        counts.append(count_rows(job))
        return counts[-1]

    monkeypatch.setattr(chunked_loss.ProjectedLoss, "count_rows", recording)
    input, linear_weight, target = loss_inputs(backend, (9,))
    target[::3] = -100
    run(ff.linear_cross_entropy, input, linear_weight, target, reduction=reduction)
    assert counts == [6]
