"""The loop behind `linear_cross_entropy`: project a chunk of rows, take its loss and gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastformer.backends.reference.cross_entropy import Plan
from fastformer.backends.tuples import replaced
from fastformer.ops import fixed_size
from fastformer.ops.arguments import MaybeTensor

# Each chunk reads the weight twice and updates its gradient, so chunks must not be too thin.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}
FEWEST_CHUNK_ROWS = 128
# Gradients of the logits are formed before any loss scale is known, and are at most the largest
# class weight. In fp16 they are scaled up to this, or the small ones would underflow. Higher,
# and the P100's fp16 partial sums would overflow and be done again in fp32.
_FP16_PEAK = 2.0**8


class ProjectedLoss(NamedTuple):
    input: Tensor  # [rows, D]
    linear_weight: Tensor  # [C, D]
    linear_bias: Tensor | None
    target: Tensor  # int64 [rows]
    class_weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    softcap: float  # 0 for none
    plan: Plan

    def count_rows(self) -> int | None:
        """How many targets are not ignored. On a GPU this is the op's one synchronisation.

        None at a fixed size, where the host cannot know.
        """
        target, classes = self.target, self.linear_weight.shape[0]
        if fixed_size.sizes_for(target):
            return None
        if target.is_cpu and target.numel():
            least, most = map(int, target.aminmax())
            if least < 0 or most >= classes:
                wrong = target[(target != self.ignore_index) & ((target < 0) | (target >= classes))]
                if len(wrong):
                    raise IndexError(
                        f"target {int(wrong[0])} is out of bounds for {classes} classes"
                    )
            if not least <= self.ignore_index <= most:
                return target.numel()
        return int((target != self.ignore_index).count_nonzero())

    def total_weight(self) -> Tensor:
        """What the mean divides by."""
        counted = self.target != self.ignore_index
        if self.class_weight is None:
            return counted.sum(dtype=torch.float32)
        classes = self.target.clamp(0, len(self.class_weight) - 1)
        return self.class_weight[classes].where(counted, 0).sum(dtype=torch.float32)

    def run(
        self,
        count: int | None,
        grad_losses: Tensor | None,
        grad_input: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> Tensor:
        """Return each row's loss and fill the fp32 gradients given.

        `count` is that of `count_rows`, and `grad_losses` None is 1.
        """
        if (kept := self._kept_rows(count)) is None:
            return self._run_all_rows(grad_losses, grad_input, grad_weight, grad_bias)
        job = replaced(self, input=self.input[kept], target=self.target[kept])
        grad_kept = None if grad_input is None else grad_input.new_empty(job.input.shape)
        losses = job._run_all_rows(
            None if grad_losses is None else grad_losses[kept], grad_kept, grad_weight, grad_bias
        )
        if grad_input is not None and grad_kept is not None:
            grad_input.zero_().index_copy_(0, kept, grad_kept)
        return losses.new_zeros(len(self.target)).index_copy_(0, kept, losses)

    def _kept_rows(self, count: int | None) -> Tensor | None:
        """None for all. At a fixed size, some whose targets are ignored fill it up."""
        if count == len(self.target):
            return None
        counted = self.target != self.ignore_index
        if count is not None:
            return counted.nonzero_static(size=count)[:, 0]
        rows = (fixed_size.sizes_for(counted) or fixed_size.Sizes()).rows(counted)
        return None if rows == len(counted) else fixed_size.wanted_first(counted, rows)[0]

    def _run_all_rows(
        self,
        grad_losses: Tensor | None,
        grad_input: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> Tensor:
        matmul = self.plan.backend.matmul
        rows, classes = self.input.shape[0], self.linear_weight.shape[0]
        grads = [grad for grad in (grad_input, grad_weight, grad_bias) if grad is not None]
        losses = self.input.new_empty(rows, dtype=torch.float32)
        if rows == 0:
            for grad in grads:
                grad.zero_()
            return losses

        target = self.target.contiguous()
        class_weight = None if self.class_weight is None else self.class_weight.float().contiguous()
        row_scale = boost = None
        if grads:
            row_scale = torch.ones_like(losses) if grad_losses is None else grad_losses.contiguous()
            if self.input.dtype == torch.float16:
                boost = _fp16_boost(row_scale, class_weight)
                row_scale = row_scale * boost
        if grad_bias is not None:
            grad_bias.zero_()

        most_rows = max(FEWEST_CHUNK_ROWS, CHUNK_LOGITS[self.input.device.type] // classes)
        chunk_count = -(-rows // most_rows)
        chunk_rows = -(-rows // chunk_count)
        buffer = self.input.new_empty(chunk_rows, classes)
        for start in range(0, rows, chunk_rows):
            end = min(start + chunk_rows, rows)
            input, logits = _rows(self.input, start, end), _rows(buffer, 0, end - start)
            matmul(input, self.linear_weight.t(), logits, self.linear_bias)
            targets, scales = _rows(target, start, end), _rows(row_scale, start, end)
            slopes = _cap(logits, self.softcap, bool(grads)) if self.softcap else None
            self.plan.forward(logits, targets, class_weight, scales, _rows(losses, start, end))
            if slopes is not None:
                logits.mul_(slopes)
                del slopes  # before the next chunk makes its own
            if grad_input is not None:
                matmul(logits, self.linear_weight, _rows(grad_input, start, end), full_range=True)
            if grad_weight is not None:
                matmul(logits.t(), input, grad_weight, accumulate=start > 0, full_range=True)
            if grad_bias is not None:
                grad_bias += logits.sum(0, dtype=torch.float32)
        if boost is not None:
            for grad in grads:
                grad.div_(boost)
        return losses


def _rows(tensor: MaybeTensor, start: int, end: int) -> MaybeTensor:
    """Spares a small call, which has one chunk, the cost of making views."""
    return tensor if tensor is None or end - start == tensor.shape[0] else tensor[start:end]


def _cap(logits: Tensor, softcap: float, gives_slopes: bool) -> Tensor | None:
    """Caps in place, and gives the derivative if asked. Half dtypes round only once."""
    curve = logits.to(torch.float32, copy=True).div_(softcap).tanh_()
    torch.mul(curve, softcap, out=logits)
    return curve.square_().neg_().add_(1) if gives_slopes else None


def _fp16_boost(row_scale: Tensor, class_weight: Tensor | None) -> Tensor:
    peak = row_scale.abs().max()
    if class_weight is not None:
        peak = peak * class_weight.abs().max()
    return _FP16_PEAK / peak.clamp(min=1e-20)
