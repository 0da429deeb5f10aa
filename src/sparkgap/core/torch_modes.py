"""The private names behind kernels that come before those of every device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from sparkgap.core import torch_operators
from sparkgap.core.torch_operators import Operator

_C: Any = torch._C
# torch has no kernels for this key, which lies above autocast and autograd. Dynamo would refuse a TorchDispatchMode.
_NAME = "TESTING_ONLY_GenericMode"


@contextmanager
def intercepting(kernels: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """On this thread, a kernel gets its operator's calls: the operator, then all arguments in one dictionary.

    It may return NotImplemented to leave a call to torch. It does not see its own calls, nor Dynamo's trial ones.
    """
    key, scoped = _C._parse_dispatch_key(_NAME), torch.library._scoped_library

    def call(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key)):
            if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is None:
                parameters = torch_operators.parameters(operator)
                given = {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs
                result = kernels[operator](operator, {each.name: each.default for each in parameters} | given)
                if result is not NotImplemented:
                    return result
            return operator(*args, **kwargs)

    with scoped("_", "IMPL") as everything, scoped("aten", "IMPL") as library:
        everything.m.fallback(key, torch.library.fallthrough_kernel, False)
        for operator in kernels:
            library.m.impl(operator.name().removeprefix("aten::"), key, partial(call, operator), False)
        with _C._IncludeDispatchKeyGuard(key):
            yield
