"""Makes a kernel behave as a torch op, and keeps the dispatcher's cost out of plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import plans
from fastformer.backends.interface import Request
from fastformer.ops.arguments import check_storage
from fastformer.ops.checking import are_plain, watcher

Outputs = tuple[Any, ...]  # tensors, and None for results that were not asked for

_LIBRARY = torch.library.Library("fastformer", "DEF")


class Operator:
    """A pure function of positional arguments, registered as `torch.ops.fastformer.<name>`.

    `allocate(*args)` makes the empty outputs and `fill(outputs, *args)` computes them. `allocate`
    is also the fake kernel, so traced and real strides cannot differ. `save` and `backward` are
    autograd's `setup_context` and `backward`; an absent incoming gradient is None. Without them,
    differentiating the operator raises: that is what a second derivative meets.

    The argument `backend` is a name in the schema and a plan in `fill`. A caller that has the plan
    passes it; otherwise it is looked up for `request(*args)`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        request: Callable[..., Request] | None,
        allocate: Callable[..., Outputs],
        fill: Callable[..., None],
        save: Callable[[Any, tuple[Any, ...], Outputs], None] | None = None,
        backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
    ) -> None:
        self._request, self._allocate, self._fill = request, allocate, fill

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
            ctx.set_materialize_grads(False)
            if save:
                save(ctx, inputs, output)

        def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if not backward:
                raise no_derivative(f"{name} kernel")
            has_grad = grads[0] is not None or any(grad is not None for grad in grads)
            leading = backward(ctx, *grads) if has_grad else ()
            return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

        def refuse_tangents(*_: Any) -> None:
            raise RuntimeError(
                f"fastformer's {name} kernel has no forward-mode derivative; "
                'run the call under use_backend("reference")'
            )

        def forward_and_save(ctx: Any, *args: Any) -> Outputs:
            outputs = self._run(*args)
            setup_context(ctx, args, outputs)
            return outputs

        _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
        _LIBRARY.impl(name, self._run_dispatched, "CompositeExplicitAutograd")
        self.op = op = getattr(torch.ops.fastformer, name).default
        self._names = [argument.name for argument in op._schema.arguments]
        self._backend_at = self._names.index("backend") if request else -1
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        torch.library.register_autograd(
            op, differentiate, setup_context=setup_context, lib=_LIBRARY
        )
        torch.library.register_vmap(op, _loop_over_batch(op, allocate), lib=_LIBRARY)

        # A forward that takes `ctx` spares autograd from binding a signature on every call.
        derivatives: dict[str, Any] = {"backward": differentiate, "jvp": refuse_tangents}
        eager = _function(name, forward=forward_and_save, **derivatives)
        # What `Function.apply` adds to this is for torch.func, which its callers have ruled out.
        self._apply = super(torch.autograd.Function, eager).apply  # type: ignore[misc]
        # torch.func does not accept the autograd of a library op.
        self._transformable = _function(
            name,
            forward=lambda *args: op(*args),
            setup_context=setup_context,
            **derivatives,
        )
        self._transformable.generate_vmap_rule = True

    def bind(
        self, eager: bool, backend: str, request: Request, tensors: tuple[Tensor | None, ...]
    ) -> tuple[Callable[..., Outputs], Any]:
        """How to make a checked call, and what to pass it as `backend`."""
        if not eager:
            return self.__call__, backend
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        return self._apply if trains else self._run, plans.get(backend, request)

    def __call__(self, *args: Any) -> Outputs:
        watching = watcher()
        if watching == "transform":
            return self._transformable.apply(*self._named(args))
        if watching == "dispatcher" or not are_plain(args):
            if not watching and has_batched_gradients(args):
                return for_each_gradient(self, args)
            return self.op(*self._named(args))
        if watching or (
            torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
        ):
            return self._apply(*args)
        return self._run(*args)

    def _named(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        at = self._backend_at
        if at < 0 or isinstance(args[at], str):
            return args
        return (*args[:at], args[at].backend.name, *args[at + 1 :])

    def _run_dispatched(self, *args: Any) -> Outputs:
        for name, arg in zip(self._names, args, strict=False):
            if isinstance(arg, Tensor):
                check_storage(name, arg)
        return self._run(*args)

    def _run(self, *args: Any) -> Outputs:
        at = self._backend_at
        if self._request and type(args[at]) is str:
            args = (*args[:at], plans.get(args[at], self._request(*args)), *args[at + 1 :])
        outputs = self._allocate(*args)
        self._fill(outputs, *args)
        return outputs


def has_batched_gradients(args: Sequence[Any]) -> bool:
    """`is_grads_batched` and vectorised Jacobians use an older vmap, which has no custom rules."""
    return any(
        isinstance(a, Tensor) and torch._C._functorch.is_legacy_batchedtensor(a) for a in args
    )


def for_each_gradient(function: Callable[..., Outputs], args: Sequence[Any]) -> Outputs:
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    entries = {
        place: torch._remove_batch_dim(arg, level, 0, 0).unbind()
        for place, arg in enumerate(args)
        if has_batched_gradients([arg])
    }
    results = [
        function(
            *[entries[place][index] if place in entries else a for place, a in enumerate(args)]
        )
        for index in range(len(next(iter(entries.values()))))
    ]
    columns = zip(*results, strict=True)
    return tuple(
        None if c[0] is None else torch._add_batch_dim(torch.stack(c), 0, level) for c in columns
    )


def no_derivative(subject: str) -> RuntimeError:
    return RuntimeError(
        f"fastformer's {subject} has no derivative here; for second derivatives, "
        'run the forward pass under use_backend("reference")'
    )


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"fastformer_{name}", (torch.autograd.Function,), members)


def _loop_over_batch(
    op: Callable[..., Outputs], allocate: Callable[..., Outputs]
) -> Callable[..., Any]:
    def rule(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Outputs, tuple[Any, ...]]:
        def arguments(pick: Callable[[Tensor, int], Tensor]) -> list[Any]:
            pairs = zip(args, in_dims, strict=True)
            return [pick(arg, dim) if isinstance(dim, int) else arg for arg, dim in pairs]

        def entry(index: int) -> Outputs:
            # Contiguous, because the caller checked the strides of the batched view only.
            return op(*arguments(lambda arg, dim: arg.select(dim, index).contiguous()))

        if info.batch_size:
            columns = zip(*map(entry, range(info.batch_size)), strict=True)
            outputs = tuple(None if c[0] is None else torch.stack(c) for c in columns)
        else:
            shapes = allocate(*arguments(lambda arg, dim: arg.sum(dim, dtype=arg.dtype)))
            outputs = tuple(None if t is None else t.new_empty((0, *t.shape)) for t in shapes)
        return outputs, tuple(None if output is None else 0 for output in outputs)

    return rule


def mark_constant(ctx: Any, *outputs: Tensor | None) -> None:
    """Declare outputs that exist only for the backward pass."""
    ctx.mark_non_differentiable(*[output for output in outputs if output is not None])
