"""Makes a kernel behave as a torch op, and keeps the dispatcher's cost out of plain eager calls."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

Outputs = tuple[Any, ...]  # tensors, and None for results that were not asked for

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_LIBRARY = torch.library.Library("fastformer", "DEF")
_SCALARS = frozenset((type(None), bool, int, float, str))  # quicker to rule out than by isinstance
_has_storage = torch._C._has_storage


class Operator:
    """A pure function of positional arguments, registered as `torch.ops.fastformer.<name>`.

    `allocate(*args)` makes the empty outputs and `fill(outputs, *args)` computes them. `allocate`
    is also the fake kernel, so traced and real strides cannot differ. `save` and `backward` are
    autograd's `setup_context` and `backward`; an absent incoming gradient is None. Without them,
    differentiating the operator raises: that is what a second derivative meets.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        allocate: Callable[..., Outputs],
        fill: Callable[..., None],
        save: Callable[[Any, tuple[Any, ...], Outputs], None] | None = None,
        backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
    ) -> None:
        self._allocate, self._fill = allocate, fill

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
            ctx.set_materialize_grads(False)
            ctx.argument_count = len(inputs)
            if save:
                save(ctx, inputs, output)

        def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if not backward:
                raise RuntimeError(
                    f"fastformer's {name} kernel has no derivative; for second derivatives, "
                    'run the forward pass under use_backend("reference")'
                )
            has_grad = grads[0] is not None or any(grad is not None for grad in grads)
            leading = backward(ctx, *grads) if has_grad else ()
            return leading + (None,) * (ctx.argument_count - len(leading))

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
        _LIBRARY.impl(name, lambda *args: self._run(*args), "CompositeExplicitAutograd")
        self.op = op = getattr(torch.ops.fastformer, name).default
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        torch.library.register_autograd(
            op, differentiate, setup_context=setup_context, lib=_LIBRARY
        )
        torch.library.register_vmap(op, _loop_over_batch(op, allocate), lib=_LIBRARY)

        # A forward that takes `ctx` spares autograd from binding a signature on every call.
        derivatives: dict[str, Any] = {"backward": differentiate, "jvp": refuse_tangents}
        eager = _function(name, forward=forward_and_save, **derivatives)
        # What `Function.apply` adds to this is for torch.func, and `__call__` has ruled that out.
        self._apply = super(torch.autograd.Function, eager).apply  # type: ignore[misc]
        # torch.func does not accept the autograd of a library op.
        self._transformable = _function(
            name,
            forward=lambda *args: op(*args),
            setup_context=setup_context,
            **derivatives,
        )
        self._transformable.generate_vmap_rule = True

    def __call__(self, *args: Any) -> Outputs:
        watching = watcher()
        if watching == "dispatcher":
            return self.op(*args)
        if watching == "transform":
            return self._transformable.apply(*args)
        needs_grad = False
        for arg in args:
            if type(arg) not in _SCALARS and isinstance(arg, Tensor):
                # The dispatcher gives memory to wrappers and to lazy zeros and negations.
                if type(arg) not in PLAIN_TENSORS or not _has_storage(arg):
                    return self.op(*args)
                if arg._is_zerotensor() or arg.is_neg():
                    return self.op(*args)
                needs_grad = needs_grad or arg.requires_grad
        if watching or (needs_grad and torch.is_grad_enabled()):
            return self._apply(*args)
        return self._run(*args)

    def _run(self, *args: Any) -> Outputs:
        outputs = self._allocate(*args)
        self._fill(outputs, *args)
        return outputs


def watcher() -> Literal["dispatcher", "transform", "tangents", None]:
    """What has to see the calls made now, apart from reverse-mode autograd."""
    if torch.compiler.is_compiling():
        return "dispatcher"
    if torch._C._are_functorch_transforms_active():
        return "transform"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "dispatcher"
    return "tangents" if forward_ad._current_level >= 0 else None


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
