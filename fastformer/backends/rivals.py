"""Settles whether our kernel or torch runs a job: by the clock on a card, and else by a rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, switches, tracing, verdicts
from fastformer.backends.choice import Choice
from fastformer.backends.interface import Job

Run = Callable[..., Any]
Field = tuple[Run, Run, Sequence[Any]]  # ours, torch's, and arguments for both

_OURS, _TORCHS = "fastformer", "torch"


def judge(
    job: Job, chosen: Choice, rival: str, field: Callable[[], Field], least_saving: float = 0.0
) -> Choice:
    """The kernel that was `chosen`, or the back end named `rival`, with the reason.

    `field` is called only for a race. torch has to save more than `least_saving` seconds, if any.
    """
    if not choice.hands_over():
        return chosen

    def prepare() -> verdicts.Contenders:
        ours, torchs, arguments = field()
        return {_TORCHS: _passes(torchs, arguments), _OURS: _passes(ours, arguments)}

    verdict = None
    if verdicts.can_time(job.kind.device):
        verdict = verdicts.race(_subject(job, chosen.backend), job.kind.device, prepare)
    if verdict is None:
        reason = choice.kernels(chosen.backend).rule(job)
        return Choice(rival, reason) if reason else chosen
    saving = verdict.seconds[_OURS] - verdict.seconds[_TORCHS]
    loses = saving > least_saving if least_saving else verdict.winner == _TORCHS
    return Choice(rival if loses else chosen.backend, str(verdict))


def faster(job: Job, chosen: Choice, ours: Run, torchs: Run, tensors: Sequence[Any]) -> Run:
    """For a row-wise op's `check`: what is to run the eager calls that are like `tensors`."""
    if switches.has_saved_tensor_hooks():
        return ours

    def field() -> Field:
        leaves = [t if t is None else leaf(t, job.trains and t.requires_grad) for t in tensors]
        return ours, torchs, leaves

    winner = judge(job, chosen, "reference", field)
    return traced(job.kind.op, winner, ours if winner.is_kernel() else torchs)


def traced(caller: str, winner: Choice, run: Run) -> Run:
    """A call is checked anew once a trace is open, so without one this costs nothing."""
    if not tracing.open_traces:
        return run

    def explained(*arguments: Any) -> Any:
        if not winner.is_kernel():
            tracing.record(caller, *winner)
        token = tracing.given_reason.set(winner.reason)
        try:
            return run(*arguments)
        finally:
            tracing.given_reason.reset(token)

    return explained


def trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def leaf(tensor: Tensor, learns: bool) -> Tensor:
    """The user's values, apart from the user's graph."""
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_(learns)


def _passes(run: Run, arguments: Sequence[Any]) -> Callable[[], object]:
    leaves = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]

    def forward_and_backward() -> object:
        out = run(*arguments)
        out = out[0] if isinstance(out, tuple) else out
        return torch.autograd.grad(out, leaves, out.detach()) if leaves else out

    return forward_and_backward


def _subject(job: Job, backend: str) -> str:
    kind, sizes = job.kind, "x".join(str(verdicts.size_class(size)) for size in job.sizes)
    by_pair = [f"{term} by pair" for term in kind.case.by_pair] if kind.case else []
    facts = (
        f"{backend} {kind.op}",
        str(kind.dtype).removeprefix("torch."),
        f"{sizes}x{kind.head_size}" if kind.head_size else sizes,
        *kind.features,
        *by_pair,
        "training" if job.trains else "forward",
        job.rival,
    )
    return ", ".join(filter(None, facts))
