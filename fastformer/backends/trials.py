"""Each op's kernels on one small input, forward and backward, against the reference.

The reference runs in float64 on the CPU: autograd's thread for a card may be the very one that
waits for the trial. A dropout mask is read off the kernel's own result for a revealing input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import reference
from fastformer.backends.interface import Backend, Request
from fastformer.backends.problems import (
    UNBOUNDED,
    ActivationProblem,
    AttentionProblem,
    CrossEntropyProblem,
    LayerNormProblem,
    empty_like_heads,
    is_packed,
    keep_scale,
)

_DROPOUT_P = 0.25
_ROWS, _WIDTH = 21, 768
_QUERIES, _KEYS = 135, 150  # several tiles, the last of them partial


class Mismatch(Exception):
    pass


def run(backend: Backend, request: Request) -> None:
    """Raise `Mismatch` for a wrong result. Torch's global generators are not touched."""
    trial = _Trial(backend, request)
    getattr(trial, request.op)()


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64).requires_grad_()


def _unfilled(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan)


class _Trial:
    def __init__(self, backend: Backend, request: Request) -> None:
        self.backend, self.request = backend, request
        self.generator = torch.Generator().manual_seed(0)
        self.dropout_p = _DROPOUT_P if "dropout" in request.features else 0.0
        self.seed = self.place(torch.tensor(0x0123_4567_89AB_CDEF)) if self.dropout_p else None
        # Wide enough for TF32, which the user may have allowed. A fault is far outside it.
        self.tolerance = 4 * max(torch.finfo(request.dtype).eps, torch.finfo(torch.float16).eps)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.request.device)

    def noise(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return self.place(values.to(self.request.dtype))

    def compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        expected = expected.detach()
        error = float((actual.to("cpu", torch.float64) - expected).abs().max())
        bound = self.tolerance * max(1.0, float(expected.abs().max()))
        if not error <= bound:
            raise Mismatch(f"{name} is off by {error:.3g}, where {bound:.3g} is allowed")

    def compare_gradients(
        self, out: Tensor, grad_out: Tensor, leaves: Sequence[Tensor], **grads: Tensor | None
    ) -> None:
        out.backward(grad_out.to(out))
        for (name, grad), leaf in zip(grads.items(), leaves, strict=False):
            if grad is not None and leaf.grad is not None:
                self.compare(f"the gradient of {name}", grad, leaf.grad)

    def dropout_factors(self, revealed: Tensor, visible: Tensor | None = None) -> Tensor:
        """`revealed` is zero where an element was dropped, and else not zero if it is `visible`."""
        kept = (revealed.cpu() != 0).double()
        dropped = 1 - float((kept if visible is None else kept[visible]).mean())
        if abs(dropped - self.dropout_p) > 0.03:
            raise Mismatch(f"dropout of {self.dropout_p} dropped a share of {dropped:.3g}")
        return kept * keep_scale(self.dropout_p)

    def attention(self) -> None:
        p = self.attention_problem()
        self.attend(p)
        if p.mask is not None:  # one that differs from query to query takes another kernel
            holes = self.noise(_QUERIES, _KEYS) > -0.5
            self.attend(p._replace(mask=p.mask & holes))

    def attend(self, p: AttentionProblem) -> None:
        out, remainder, stats = p.empty_outputs(p.query.dtype != torch.float32)
        self.backend.attention_forward(p, out.fill_(math.nan), remainder, stats)
        grad_out = self.noise(*out.shape)
        dq, dk, dv = (empty_like_heads(t, t.shape[-1]).fill_(math.nan) for t in p[:3])
        grad_bias = None
        if p.bias is not None and "bias_grad" in self.request.features:
            grad_bias = torch.zeros_like(p.bias, dtype=torch.float32)
        self.backend.attention_backward(p, out, remainder, stats, grad_out, dq, dk, dv, grad_bias)

        leaves = [_exact(t) for t in (*p[:3], p.bias) if t is not None]
        query, key, value = leaves[:3]
        fields: list[Any] = [field.cpu() if isinstance(field, Tensor) else field for field in p]
        on_cpu = AttentionProblem(*fields)
        # Attention over one-hot values gives the weights, dense or packed.
        keys = key.shape[0 if is_packed(p) else 2]
        one_hot = torch.eye(keys, dtype=torch.float64)
        one_hot = (one_hot[:, None] if is_packed(p) else one_hot).expand(*key.shape[:-1], keys)
        exact = on_cpu._replace(query=query, key=key, value=one_hot, dropout_p=0.0)
        weights = reference.attention(exact._replace(bias=None if p.bias is None else leaves[3]))
        if self.dropout_p:
            weights = weights * self.dropout_factors(self.weights(p, one_hot), weights > 1e-4)
        value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        expected = torch.einsum(
            "qhk,khd->qhd" if is_packed(p) else "bhqk,bhkd->bhqd", weights, value
        )
        self.compare("the output", out, expected)
        self.compare_gradients(expected, grad_out, leaves, q=dq, k=dk, v=dv, bias=grad_bias)

    def attention_problem(self) -> AttentionProblem:
        features, size = self.request.features, max(1, self.request.head_size)
        heads, key_heads = 2, 1 if "grouped" in features else 2

        def rows(length: int, heads: int) -> Tensor:
            tokens = self.noise(2, length, heads, size)
            return tokens.flatten(0, 1) if "packed" in features else tokens.transpose(1, 2)

        p = AttentionProblem(
            rows(_QUERIES, heads),
            rows(_KEYS, key_heads),
            rows(_KEYS, key_heads),
            seed=self.seed,
            window_left=70 if "window" in features else UNBOUNDED,
            window_right=0 if "causal" in features else 9 if "window" in features else UNBOUNDED,
            scale=size**-0.5,
            softcap=5.0 if "softcap" in features else 0.0,
            dropout_p=self.dropout_p,
        )
        if "packed" in features:
            offsets = [[0, length - 40, 2 * length] for length in (_QUERIES, _KEYS)]
            queries, keys = (self.place(torch.tensor(o, dtype=torch.int32)) for o in offsets)
            p = p._replace(cu_seqlens_q=queries, cu_seqlens_k=keys)
            p = p._replace(max_seqlen_q=_QUERIES + 40, max_seqlen_k=_KEYS + 40)
        if "mask" in features:
            lengths = torch.tensor([_KEYS, 75]).view(2, 1, 1, 1)
            p = p._replace(mask=self.place(torch.arange(_KEYS) < lengths))
        if "bias" in features:
            p = p._replace(bias=self.noise(1, heads, _QUERIES, _KEYS))
        if "alibi" in features:
            p = p._replace(alibi_slopes=self.place(torch.tensor([0.05, 0.01], dtype=torch.float32)))
        return p

    def weights(self, p: AttentionProblem, one_hot: Tensor) -> Tensor:
        """The kernel's own, after dropout, for as many keys at a time as a value has elements."""
        size, pieces = p.value.shape[-1], []
        for piece in one_hot.split(size, -1):
            value = torch.zeros_like(p.value)
            value[..., : piece.shape[-1]] = piece.to(value)
            out, remainder, stats = p.empty_outputs(p.query.dtype != torch.float32)
            self.backend.attention_forward(p._replace(value=value), out, remainder, stats)
            pieces.append(out[..., : piece.shape[-1]])
        return torch.cat(pieces, -1)

    def add_layer_norm(self) -> None:
        x, residual, grad_out = (self.noise(_ROWS, _WIDTH) for _ in range(3))
        inputs = x, residual, self.noise(_WIDTH), self.noise(_WIDTH)
        p = LayerNormProblem(*inputs, self.seed, self.dropout_p, 1e-5)
        out, total = _unfilled(x), _unfilled(x)
        stats = x.new_empty((_ROWS, 2), dtype=torch.float32)
        ones = p._replace(x=torch.ones_like(x), residual=torch.zeros_like(x))
        self.backend.layer_norm_forward(ones, out, total, stats)
        self.backend.layer_norm_forward(p, out, None, stats)
        dx, dr, dw, db = map(_unfilled, inputs)
        self.backend.layer_norm_backward(p, stats, grad_out, None, dx, dr, dw, db)

        leaves = x, residual, weight, bias = [_exact(t) for t in inputs]
        dropped = x * self.dropout_factors(total)
        expected, _ = reference.add_layer_norm(dropped, residual, weight, bias, 0.0, p.eps)
        self.compare("the output", out, expected)
        self.compare_gradients(expected, grad_out, leaves, x=dx, residual=dr, weight=dw, bias=db)

    def feed_forward(self) -> None:
        activation = self.request.features[0]
        projected, bias = self.noise(_ROWS, _WIDTH), self.noise(_WIDTH)
        p = ActivationProblem(projected, bias, activation, self.seed, self.dropout_p)
        hidden, again, revealed = (_unfilled(projected) for _ in range(3))
        self.backend.activation_forward(p, hidden)
        ones = torch.ones_like(projected)
        self.backend.activation_forward(p._replace(projected=ones, bias=ones[0]), revealed)
        grad_hidden = self.noise(_ROWS, _WIDTH)
        grad, grad_bias = grad_hidden.clone(), _unfilled(bias)
        if activation == "relu":  # as the op calls it: the mask is read off the output
            p = p._replace(projected=hidden, bias=None, seed=None)
        self.backend.activation_backward(
            p, grad, None if activation == "relu" else again, grad_bias
        )

        leaves = [_exact(projected), _exact(bias)]
        expected = reference.ACTIVATION_FUNCTIONS[activation](leaves[0] + leaves[1])
        expected = expected * self.dropout_factors(revealed)
        self.compare("the hidden layer", hidden, expected)
        if activation != "relu":
            self.compare("the recomputed hidden layer", again, expected)
        self.compare_gradients(expected, grad_hidden, leaves, projected=grad, bias=grad_bias)

    def linear_cross_entropy(self) -> None:
        classes, smoothing = 4099, 0.1
        logits, row_scale = self.noise(_ROWS, classes) * 3, self.noise(_ROWS).float()
        target = torch.randint(classes, (_ROWS,), generator=self.generator)
        target[3] = ignored = -100
        leaf = _exact(logits)
        expected = F.cross_entropy(leaf, target, reduction="none", label_smoothing=smoothing)
        losses = _unfilled(row_scale)
        problem = CrossEntropyProblem(logits, self.place(target), None, ignored, smoothing)
        self.backend.cross_entropy(problem, losses, row_scale)
        self.compare("the loss", losses, expected)
        self.compare_gradients(expected, row_scale, [leaf], logits=logits)
