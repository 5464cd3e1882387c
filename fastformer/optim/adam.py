"""Adam and AdamW: the kernels take the tensors that they cover, and torch's code the rest."""

import math
from collections.abc import Callable
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from fastformer.backends import choice, plans
from fastformer.backends.reference import adam as contract
from fastformer.ops import fixed_size, weight_copies
from fastformer.ops.checking import PLAIN_TENSORS, watcher

Group = dict[str, Any]
_STATE = ("step", "exp_avg", "exp_avg_sq")
_kind = attrgetter("dtype", "layout", "device")
_TORCHS_ALONE = ("amsgrad", "differentiable")
_PASSED_ON = (
    *("lr", "eps", "weight_decay", "decoupled_weight_decay", "maximize"),
    *("amsgrad", "foreach", "capturable", "differentiable", "fused"),
)


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, which also clips the gradients' joint 2-norm to `max_grad_norm`.

    `grad_norm` then holds that norm, unscaled and before clipping, as a tensor.
    """

    max_grad_norm: float | None = None
    grad_norm: Tensor | None = None
    # A scaler sets `grad_scale` and `found_inf` during a step. Given only the first, the step looks
    # for infinities itself, and leaves the answer in `_skipped`.
    _step_supports_amp_scaling = True
    _skipped: Tensor | None = None
    _reports_its_writes = True  # to `weight_copies`

    def __init__(
        self, params: Any, *args: Any, max_grad_norm: float | None = None, **kwargs: Any
    ) -> None:
        if max_grad_norm is not None:
            if not isinstance(max_grad_norm, Real) or isinstance(max_grad_norm, bool):
                raise TypeError(f"max_grad_norm must be a number or None, not {max_grad_norm!r}")
            if not max_grad_norm > 0:
                raise ValueError(f"max_grad_norm must be above 0, or None, not {max_grad_norm}")
        super().__init__(params, *args, **kwargs)
        self.max_grad_norm = max_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def state_dict(self) -> dict[str, Any]:
        """Counts of steps are on the CPU wherever torch's optimizer keeps them there."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if not (group["fused"] or group["capturable"]):
                for index in filter(saved["state"].get, group["params"]):
                    state = saved["state"][index]
                    saved["state"][index] = state | {"step": state["step"].cpu()}
        return saved

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.grad_norm = self._skipped = None
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            self._update()
        return loss

    def _update(self) -> None:
        plan, own, rest = self._divide()
        grads = [weight.grad for group in rest for weight in group["params"]]
        if not (own.weights or grads):
            return
        device = (own.weights or grads)[0].device
        scale, overflowed = (
            None if given is None else given.to(device, torch.float32).reshape(())
            for given in map(vars(self).get, ("grad_scale", "found_inf"))
        )
        may_skip = scale is not None or overflowed is not None
        measures = self.max_grad_norm is not None or (may_skip and overflowed is None)
        max_norm = math.inf if self.max_grad_norm is None else self.max_grad_norm
        squares = _squares(grads, scale, device) if grads and measures else None

        if own.weights:
            table, outcome = contract.Table.of(own), own.steps[0].new_empty(3)
            sums = outcome.new_empty(table.chunks + bool(grads)) if measures else None
            if sums is not None and squares is not None:
                sums[-1] = squares
            plan.forward(table, scale, overflowed, max_norm, sums, outcome)
            torch.autograd.graph.increment_version(own.weights)
            if copies := weight_copies.active.copies:
                copies.note_written(own.weights, own.copies)
        elif measures or may_skip:
            outcome = contract.judge(squares, scale, overflowed, max_norm)
        if measures or may_skip:
            norm, skipped, factor = outcome.unbind()
            self.grad_norm = norm if measures else None
            self._skipped = skipped if may_skip else None
            for place in {grad.device for grad in grads}:
                torch._foreach_mul_([g for g in grads if g.device == place], factor.to(place))
        for group in rest:
            self._leave_to_torch(group)

    def _divide(self) -> tuple[Any, contract.Columns, list[Group]]:
        """The plan, what it takes, all on one device, and what is left of each group."""
        own, rest = contract.Columns([], [], [], [], [], [], []), []
        copies = weight_copies.active.copies
        groups = [(group, _options(group)) for group in self.param_groups]
        covered = (weight for group, options in groups if options for weight in group["params"])
        first = next((w for w in covered if w.grad is not None and _are_dense(w.device, [w])), None)
        plan = None if first is None else _plan(first, copies.dtype if copies else torch.float32)
        for group, options in groups:
            left = [weight for weight in group["params"] if weight.grad is not None]
            if plan and options and first is not None:
                # A whole group is checked much faster than its tensors one by one.
                if self._take(own, left, options, first.device):
                    continue
                left = [each for each in left if not self._take(own, [each], options, first.device)]
            if left:
                rest.append(group | {"params": left})
        own.copies.extend(copies.targets(own.weights) if copies else [None] * len(own.weights))
        return plan, own, rest

    def _take(
        self, own: contract.Columns, weights: list[Any], options: Any, device: torch.device
    ) -> bool:
        """All of them, if the kernels can go by their addresses and those of their state."""
        grads, sizes = [weight.grad for weight in weights], [each.numel() for each in weights]
        if not (all(sizes) and _are_dense(device, weights) and _are_dense(device, grads, sizes)):
            return False
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                zeros = weight.new_zeros(()), torch.zeros_like(weight), torch.zeros_like(weight)
                state.update(zip(_STATE, zeros, strict=True))
        steps, means, squares = ([state[key] for state in states] for key in _STATE)
        if not _are_dense(device, means + squares, sizes * 2):
            for weight, moment in zip(weights * 2, means + squares, strict=True):
                if moment.shape != weight.shape:
                    raise ValueError(
                        f"the optimizer's state has moments of shape {list(moment.shape)} "
                        f"for a parameter of shape {list(weight.shape)}"
                    )
            return False
        if set(map(_kind, steps)) - {(torch.float32, torch.strided, device)}:
            # torch counts on the CPU, unless it is fused
            steps = [step.to(device, torch.float32).reshape(()) for step in steps]
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
        for column, more in zip(own[:5], (weights, grads, means, squares, steps), strict=True):
            column.extend(more)
        own.options.extend([options] * len(weights))
        return True

    def _leave_to_torch(self, group: Group) -> None:
        # Only torch's fused kernel can skip a step without the host's knowing.
        if self._skipped is not None and not group["fused"] and self._skipped.item():
            return
        tensors: list[Any] = [[] for _ in range(6)]
        has_complex = self._init_group(group, *tensors)
        torch_adam(  # type: ignore[misc]
            *tensors,
            has_complex=has_complex,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            found_inf=self._skipped if group["fused"] else None,
            **{name: group[name] for name in _PASSED_ON},
        )
        weight_copies.note_unseen_write(group["params"])


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `max_grad_norm` and `grad_norm` as in `Adam`."""


def _options(group: Group) -> contract.Options | None:
    """None if the kernels do not cover them."""
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    if any(map(group.get, _TORCHS_ALONE)) or any(map(torch.is_tensor, numbers)):
        return None
    rate, beta1, beta2, eps, decay = numbers
    l2, shrink = (0.0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    sign = -1.0 if group["maximize"] else 1.0
    return contract.Options(rate, 1 - beta1, beta2, 1 - beta2, eps, l2, shrink, sign)


def _plan(weight: Tensor, copies: torch.dtype) -> Any:
    """None where torch has to run it. A graph could not hold the copy of the table to the card."""
    request = contract.Request(weight.device, copies)
    if watcher() or fixed_size.is_capturing(weight):
        return None
    chosen = choice.select(request.kind())
    if not chosen.is_kernel():
        choice.trace_fallback(contract.OP, chosen)
        return None
    choice.trace_kernel(contract.OP, chosen.backend)
    return plans.get(chosen.backend, request)


def _are_dense(device: torch.device, tensors: list[Any], sizes: list[int] | None = None) -> bool:
    """Whether all are plain, contiguous fp32 with memory, and have those sizes."""
    return (
        PLAIN_TENSORS.issuperset(map(type, tensors))
        and {(torch.float32, torch.strided, device)}.issuperset(map(_kind, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and all(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
        and (sizes is None or sizes == list(map(Tensor.numel, tensors)))
    )


def _squares(grads: list[Tensor], scale: Tensor | None, device: torch.device) -> Tensor:
    if any(grad.is_sparse for grad in grads):
        raise RuntimeError("Adam does not take sparse gradients; torch.optim.SparseAdam does")
    norms = []
    for kind in dict.fromkeys(map(type, grads)):
        norm = torch.nn.utils.get_total_norm([grad for grad in grads if type(grad) is kind])
        whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # of a DTensor
        norms.append(whole.to(device, torch.float32))
    return (torch.stack(norms) / (1 if scale is None else scale)).square().sum()
