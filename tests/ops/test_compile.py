"""Every op under torch.compile and torch.export, and as a registered torch op."""

import shutil
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from tests.accuracy import assert_accurate, run
from tests.ops.calls import qkv
from tests.ops.examples import EXAMPLES, each_example, every_op

pytestmark = [pytest.mark.framework, pytest.mark.kernels]

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def assert_as_eager(candidate, function, *inputs):
    ours, eager = run(candidate, *inputs), run(function, *inputs)
    torch.testing.assert_close(ours.tensors(), eager.tensors(), atol=2e-5, rtol=2e-5)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastformer":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_example
@pytest.mark.usefixtures("deterministic")
def test_opcheck(backend, example):
    with KernelCalls() as mode:
        run(example.function(0.2), *example.inputs(backend, dtype=torch.bfloat16))
    (forward, args), *backward_calls = mode.calls
    torch.library.opcheck(forward, args)
    for op, args in backward_calls:
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def test_one_graph_holds_every_op_and_traces_its_kernels(backend):
    function, inputs = every_op(backend, dropout_p=0.2)
    candidate = compiled(function)
    assert_as_eager(candidate, function, *inputs)
    with ff.trace() as calls:
        candidate(*inputs)
    assert [(c.op, c.backend) for c in calls] == [(e.op, backend.name) for e in EXAMPLES.values()]


def test_dynamic_lengths_need_one_compilation(backend):
    function, inputs = every_op(backend, dropout_p=0.2, length=11)
    candidate = compiled(function, dynamic=True)
    assert_as_eager(candidate, function, *inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(candidate, function, *every_op(backend, length=37)[1])


@pytest.fixture
def compiler(backend, request):
    from torch._inductor import config

    if request.param == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs g++")
    is_old_card = backend.device.type == "cuda" and torch.cuda.get_device_capability() < (7, 0)
    if request.param == "inductor" and is_old_card:
        pytest.skip("Inductor needs sm_70 or later")
    # Probing the CPU's vector units would take Inductor longer than all the rest.
    with config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield partial(compiled, backend=request.param)


@pytest.mark.parametrize(
    ("compiler", "checkpointed", "budget"),
    [
        ("aot_eager", True, 1.0),
        ("aot_eager", False, 0.0),
        ("aot_eager", True, 0.5),
        ("inductor", False, 0.0),
    ],
    indirect=["compiler"],
)
def test_recomputation_keeps_the_mask(backend, compiler, checkpointed, budget):
    """Given its masks the function is linear: ⟨dx, x⟩ = ⟨dy, y⟩ if both passes share them."""

    def function(value):
        out = torch.stack([ff.attention(query, key, value, dropout_p=0.5) for _ in range(2)])
        return ff.add_layer_norm(out, None, None, None, dropout_p=0.5, return_sum=True)[1]

    query, key, value = qkv(backend, queries=9, grad=False)
    inner = partial(checkpoint, function, use_reentrant=False) if checkpointed else function
    with torch._functorch.config.patch(activation_memory_budget=budget):
        candidate = compiler(lambda value: inner(value))
        out = candidate(value.requires_grad_())
        out.backward(out.detach())
        assert not torch.equal(candidate(value), out)
    kept_twice = (out != 0).all(0)
    assert not torch.equal(*out[:, kept_twice]), "two calls in one graph shared a seed"
    torch.testing.assert_close((value.grad * value).sum(), out.square().sum(), atol=0, rtol=1e-4)


@pytest.mark.parametrize("compiler", ["inductor"], indirect=True)
def test_the_fake_kernels_promise_the_real_strides(backend, compiler):
    """Inductor asserts them. One of the queries is transposed."""
    function, inputs = every_op(backend, dropout_p=0.2)
    with torch._inductor.config.patch(fallback_random=True):
        assert_as_eager(compiler(function), function, *inputs)


def test_autocast_inside_a_graph(backend):
    function, inputs = every_op(backend)
    with torch.autocast(backend.device.type, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))


def test_a_graph_follows_use_backend_and_holds_the_reference_too(backend):
    # The reference of packed attention reads its offsets, which no graph can hold.
    names = "attention", "pre-norm", "gelu", "rms-norm", "gated", "rotary", "mean-loss"
    examples = [EXAMPLES[name] for name in names]
    steps = [(example.function(), example.inputs(backend, grad=False)) for example in examples]
    candidate = compiled(lambda: [step(*inputs) for step, inputs in steps], backend="eager")
    on_kernels = candidate()
    with ff.use_backend("reference"), ff.trace() as calls:
        on_reference = candidate()
    assert calls == []
    torch.testing.assert_close(on_reference, on_kernels, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", ["attention", "gelu", "mean-loss"])
def test_a_graph_exported_for_inference_still_trains(backend, name):
    example = EXAMPLES[name]

    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return example.function()(*inputs)

    inputs = example.inputs(backend)
    with torch.no_grad():
        exported = torch.export.export(Model(), tuple(inputs)).module()
    assert_accurate(run(exported, *inputs), example.formula(), *inputs)
