"""What a model's `forward` returns."""

from typing import Any, TypeVar

from torch.utils import _pytree

Kind = TypeVar("Kind", bound="Output")


class Output(dict[str, Any]):
    """Results by attribute, key or position. One that was not computed is None as an attribute.

    A subclass annotates its names. As a dict, it can be gathered by `nn.DataParallel`.
    """

    def __init_subclass__(cls) -> None:
        """FSDP, DDP and the exporter find a result's tensors through torch's registry of trees."""
        _pytree.register_pytree_node(
            cls,
            lambda output: (list(output.values()), list(output)),
            lambda values, names: cls(zip(names, values, strict=True)),
            serialized_type_name=f"{cls.__module__}.{cls.__name__}",
        )

    @classmethod
    def of(cls: type[Kind], **results: Any) -> Kind:
        return cls([(name, value) for name, value in results.items() if value is not None])

    def __getattr__(self, name: str) -> Any:
        if name not in type(self).__annotations__:
            raise AttributeError(f"{type(self).__name__} has no {name}")
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]
