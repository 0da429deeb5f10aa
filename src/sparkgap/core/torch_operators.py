"""The private names of torch's dispatcher and of its decompositions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload as Operator

from sparkgap.core import trees

__all__ = ["Operator"]
_C: Any = torch._C


def named(name: str) -> Operator:
    """The operator with a name such as "sum" or "sum.dim_IntList"."""
    packet, _, overload = name.partition(".")
    operator: Operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return operator


def with_kernel(key: str) -> list[str]:
    """The names of the operators that have a kernel for this very key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def tensor_parameters(operator: Operator) -> dict[int, str]:
    """The names of the positional parameters that take one tensor, by position."""
    parameters = enumerate(operator._schema.arguments)
    return {index: each.name for index, each in parameters if str(each.type) == "Tensor" and not each.kwarg_only}


def is_mutating(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a call changes. Batch norm does not declare its statistics."""
    parameters = operator._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    if operator.name().startswith("aten::native_batch_norm") and "momentum" in given and given["training"]:
        names += [name for name in ("running_mean", "running_var") if given[name] is not None]
    return [given[name] for name in names]


def is_check(operator: Operator) -> bool:
    """Whether it returns nothing and changes nothing, as an assertion does."""
    return not operator._schema.returns and not operator._schema.is_mutable


@contextmanager
def fallback(function: Callable[..., Any], keys: Sequence[str], also: Sequence[str]) -> Iterator[None]:
    """In the block, `function` stands in for the kernels that these keys lack, and for those in `also`."""
    scoped = torch.library._scoped_library
    with scoped("_", "IMPL") as everything, scoped("aten", "IMPL") as library:
        for key in [getattr(_C.DispatchKey, name) for name in keys]:  # Not all keys can be given by name.
            everything.m.fallback(key, function, False)
            for name in also:
                library.m.impl(name, key, partial(function, named(name)), False)
        yield


def composite(operator: Operator) -> Callable[..., Any]:
    """The definition in terms of other operators that torch itself uses on the CPU."""
    return lambda *args, **kwargs: operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(operator: Operator) -> Callable[..., Any]:
    """torch's reference in Python, as a kernel for a lazy device."""
    return with_views(decomposition_table[operator])


def with_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function use views and work in place within a lazy device's kernel, which runs below functionalization."""

    def unwrap(tensor: Tensor) -> Tensor:
        if not torch._is_functional_tensor(tensor):
            return tensor
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor)

    def wrap(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu or torch._is_functional_tensor(tensor) else torch._to_functional_tensor(tensor)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
            args, kwargs = trees.map_tensors((args, kwargs), wrap)
            return trees.map_tensors(function(*args, **kwargs), unwrap)

    return kernel


reference: Callable[[Operator], Callable[..., Any] | None] = decomposition_table.get
"""torch's definition of an operator in Python, if it has one."""


class Parameter(NamedTuple):
    name: str
    kind: str
    """Its type in the schema, such as "Tensor" or "Optional[number]"."""
    default: Any
    is_keyword: bool
    is_out: bool


def parameters(operator: Operator) -> list[Parameter]:
    return [
        Parameter(each.name, str(each.type), each.default_value, each.kwarg_only, each.is_out)
        for each in operator._schema.arguments
    ]


def result_count(operator: Operator) -> int:
    return len(operator._schema.returns)


def overloads(family: str) -> list[Operator]:
    """Those that the dispatcher knows. The others belong to TorchScript."""
    packet = getattr(torch.ops.aten, family, None)
    found = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return [operator for operator in found if _C._dispatch_has_kernel(operator.name())]


def takes_numbers_as_tensors(family: str) -> bool:
    return bool(_C._should_allow_numbers_as_tensors(family))


def on_cpu_kernel(operator: Operator) -> Callable[..., Any]:
    """Call the CPU's kernel with tensors of any device. Only one that touches no data may be called so."""
    return partial(operator.redispatch, _C.DispatchKeySet(_C.DispatchKey.CPU))
