"""Choose the submodules that are gathered as one under FSDP2, and those whose activations are computed again."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

from torch import nn
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from sparkgap.core import torch_private

Policy = type[Module] | Collection[type[Module]] | Callable[..., bool] | None
"""Classes, or a function such as those of `torch.distributed.fsdp.wrap`."""

_LEAST_ELEMENTS = 2**20
"""In a unit that no policy has asked for. Each costs three collectives in a step."""


def check(name: str, policy: Any) -> None:
    classes = [policy] if isinstance(policy, type) else policy
    are_classes = isinstance(classes, Collection) and all(
        isinstance(c, type) and issubclass(c, Module) for c in classes
    )
    if not (policy is None or are_classes or (callable(classes) and not isinstance(policy, Module))):
        raise TypeError(
            f"{name}={policy!r} is not valid. Pass a set of module classes, such as {{Block}}, or a policy from "
            "torch.distributed.fsdp.wrap."
        )


def chosen(model: Module, policy: Policy) -> list[Module]:
    """The inner ones first. By default they are the large members of lists of layers."""
    uses = _uses(model)
    listed = {child for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential) for child in each}
    units: list[Module] = []
    taken: set[int] = set()
    for module in _inner_first(model):
        own = [parameter for parameter in module.parameters() if id(parameter) not in taken]
        size = sum(parameter.numel() for parameter in own)
        is_wanted = module in listed and size >= _LEAST_ELEMENTS if policy is None else _accepts(policy, module, size)
        # A parameter that is tied to one outside the module belongs to the unit around both.
        if own and is_wanted and all(uses[key] == count for key, count in _uses(module).items()):
            units.append(module)
            taken.update(map(id, own))
    return units


def recompute(model: Module, policy: Policy) -> list[Module]:
    """Have the policy's modules keep their inputs alone for the backward pass. Returns them."""
    sizes = {module: sum(map(nn.Parameter.numel, module.parameters())) for module in _inner_first(model)}
    found = [module for module, size in sizes.items() if policy is not None and _accepts(policy, module, size)]
    for module in found:
        module.forward = partial(_recomputed, module, module.forward)
    return found


def _recomputed(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = {name: buffer.clone() for name, buffer in module.named_buffers()} if module.training else {}
    passes = nullcontext(), _WithBuffers(module, earlier)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: passes)


class _WithBuffers(ExitStack):
    """The second pass sees the buffers that the first saw, and leaves running statistics as they are."""

    def __init__(self, module: Module, buffers: dict[str, Any]) -> None:
        super().__init__()
        self._module, self._buffers = module, buffers

    def __enter__(self) -> Any:
        for name, buffer in self._buffers.items():
            owner, key = torch_private.place_of_buffer(self._module, name)
            self.enter_context(mock.patch.dict(owner, {key: buffer.clone()}))
        return self


def _accepts(policy: Any, module: Module, size: int) -> bool:
    if isinstance(policy, type | Collection):
        return isinstance(module, policy if isinstance(policy, type) else tuple(policy))
    return bool(policy(module=module, recurse=False, nonwrapped_numel=size))


def _inner_first(model: Module) -> Iterator[Module]:
    """Each submodule that can be called, once."""
    seen: set[Module] = set()

    def below(module: Module) -> Iterator[Module]:
        for child in module.children():
            if child not in seen:
                seen.add(child)
                yield from below(child)
                yield child

    return (module for module in below(model) if type(module).forward is not Module.forward)


def _uses(module: Module) -> Counter[int]:
    """How many different modules hold each parameter."""
    return Counter(id(parameter) for each in module.modules() for parameter in each.parameters(recurse=False))
