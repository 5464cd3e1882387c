"""Which products take the `half2` kernel: it has to pass its trial, and then to beat cuBLAS."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice, first_use, recording, replay, verdicts
from fastformer.backends.cuda import matmul
from fastformer.backends.interface import Backend, Kind
from fastformer.backends.trials import Trial, exact, unfilled

_OURS, _THEIRS = "half2", "cuBLAS"


def is_taken(backend: Backend, a: Tensor, b: Tensor, out: Tensor, full_range: bool) -> bool:
    """For fp16 operands on a card that has the kernel. Naming the back end forces it."""
    sizes, device, layout = (a.shape[0], b.shape[1], a.shape[1]), a.device, matmul.layout(a, b)
    if not 0 < min(sizes) <= max(sizes) <= matmul.MAX_SIZE:
        return False
    if not verdicts.can_time(device):  # the emulator
        return True
    kind = Kind(matmul.OP, device, torch.float16, 0, (layout,))
    refusal = first_use.refusal("cuda", backend, kind, trial)
    if choice.named_backend() == "cuda":
        if refusal:
            raise RuntimeError(f"the cuda back end cannot run this {matmul.OP} call: {refusal}")
        return True
    if refusal:
        return False

    is_recorded = recording.current.record is not None

    def prepare() -> verdicts.Contenders:
        left, right = matmul.noise(layout, *sizes, device)
        tensors = left, right, left.new_empty(out.shape, dtype=out.dtype)
        theirs = partial(Backend.matmul, backend, full_range=full_range)
        bind: Any = partial(_replayed, backend) if is_recorded else partial
        return {_THEIRS: bind(theirs, *tensors), _OURS: bind(matmul.multiply, *tensors)}

    subject = f"fp16 product {layout} {'x'.join(str(verdicts.size_class(n)) for n in sizes)}"
    subject += " into fp32" * (out.dtype == torch.float32) + " in a layer" * is_recorded
    verdict = verdicts.race(subject, device, prepare)
    return verdict is not None and verdict.winner == _OURS


def _replayed(
    backend: Backend, function: Callable[..., None], *tensors: Tensor
) -> Callable[[], object]:
    """The call as a fused layer makes it, without the Python that settles its launches."""
    memory = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]
    with recording.recording(tensors[0].device) as record:
        given = [record.allocate(each.shape, each.dtype) for each in memory]
        pairs = zip(given, tensors, strict=True)
        function(*[buffer.as_strided(tensor.shape, tensor.stride()) for buffer, tensor in pairs])
    spans = [replay.Span(given, len(record.steps), [])]
    (only,) = replay.arrange(record, spans, backend.pooled_bytes, backend.alignment)
    return lambda: only.run(memory.copy(), memory[0])


def trial(t: Trial) -> None:
    """Every loop and both kernels' epilogues, on tiles and slabs that the matrices end inside."""
    layout, rows, columns = t.kind.features[0], 136, 152
    never_split = matmul.CHAINS[0] - 8
    for depth in (never_split, *(chain * chain // 2 + 24 for chain in matmul.CHAINS)):
        a, b = matmul.laid_out(layout, t.noise(rows, depth), t.noise(depth, columns) / depth**0.5)
        product, bias = exact(a) @ exact(b), t.noise(columns)
        out, hidden = unfilled(t.noise(2, rows, columns))
        matmul.multiply(a, b, out, bias, activation=matmul.Activation("gelu", hidden))
        t.compare(f"a product of depth {depth}", out, product + exact(bias))
        t.compare("its activation", hidden, F.gelu(product + exact(bias)))

        wide = t.noise(rows, columns).float() * 2**20
        expected = product * 2**20 + exact(wide)
        matmul.multiply(a * 2**8, b * 2**12, wide, accumulate=True)
        t.compare("the same beyond fp16's range", wide, expected)
