"""Every private name of torch that sparkgap uses, but for Dynamo's. tests/contracts pins their behaviour."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

announce_update: Callable[[Tensor], None] = torch._functionalize_commit_update  # type: ignore[attr-defined]
"""Tell the views of a lazy tensor that its value has changed."""

storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
"""A number that tensors have in common exactly if they are views of the same memory."""

tensor_holders: Callable[[Tensor], int] = torch._C.TensorBase._use_count  # type: ignore[attr-defined]
"""The references to a tensor from outside Python, such as another tensor's `.grad`."""

is_lazy: Callable[[Tensor], bool] = torch._is_functional_tensor
is_lazy_base: Callable[[Tensor], bool] = torch._is_functional_tensor_base
"""Whether a lazy tensor is no view or alias of another."""
lazy_value: Callable[[Tensor], Tensor] = torch._from_functional_tensor
"""What a lazy tensor holds now. Using that instead leaves a stale view stale."""

version: Callable[[Tensor], int] = attrgetter("_version")
"""A number that rises when a tensor is changed in place."""

dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
"""A number that changes with each change of a dictionary that has entries, and that no other dictionary has."""

BEFORE_ASSIGNING_DATA = "_has_compatible_shallow_copy_type"
"""The one operator that `tensor.data = value` calls."""

InferenceMode = torch._C._InferenceMode
without_torch_functions = torch._C.DisableTorchFunction

_optimizer_module = import_module("torch.optim.optimizer")
_python_kernels: dict[tuple[str, str], list[Callable[..., Any]]] = {}
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
_GRADIENT_HOOKS = (attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks"))
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def storage_holders(tensor: Tensor) -> int:
    """A number that rises with each view of a tensor's memory."""
    return int(torch._C._storage_Use_Count(storage_id(tensor)))  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def revived(reference: weakref.ref[Tensor]) -> Tensor | None:
    """The tensor behind a weak reference, safe to hold even if only torch itself still held it."""
    if (tensor := reference()) is not None:
        tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def replacing_inference_mode(block: Callable[[bool], Any]) -> AbstractContextManager[Any]:
    """Have `torch.inference_mode(mode)` enter `block(mode)`, however it was imported, and in Dynamo's graphs too."""
    return mock.patch.object(torch._C, "_InferenceMode", block)


def replacing_halves_of_clipping(norm: Callable[..., Any], scale: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have `clip_grad_norm_`, however it was imported, call these for `get_total_norm` and `clip_grads_with_norm_`."""
    return mock.patch.multiple(torch.nn.utils.clip_grad, _get_total_norm=norm, _clip_grads_with_norm_=scale)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the data of `other`, on any device. Its identity, attributes and hooks stay."""
    hooks, late_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    # The setters attach the hooks to the new autograd record.
    if hooks is not None:
        tensor._backward_hooks = hooks
    if late_hooks is not None:
        tensor._post_accumulate_grad_hooks = late_hooks


def on_swap(listener: Callable[[Tensor, Tensor], None]) -> AbstractContextManager[Any]:
    """Report each `swap_contents` and `torch.utils.swap_tensors`, which call no operator."""
    stock = torch._C._swap_tensor_impl

    def swap(tensor: Tensor, other: Tensor) -> None:
        stock(tensor, other)
        listener(tensor, other)

    return mock.patch.object(torch._C, "_swap_tensor_impl", swap)


def have_gradient_hooks(tensors: list[Tensor]) -> bool:
    return any(any(map(hooks_of, tensors)) for hooks_of in _GRADIENT_HOOKS)


def gradient_hook(tensor: Tensor) -> Callable[..., Any] | None:
    return next((hook for hooks_of in _GRADIENT_HOOKS for hook in (hooks_of(tensor) or {}).values()), None)


def step_extension(optimizer: Optimizer) -> Callable[..., Any] | None:
    """Return a hook or wrapper that `optimizer.step` would call, if there is one."""
    for hooks in (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _optimizer_module._global_optimizer_pre_hooks,
        _optimizer_module._global_optimizer_post_hooks,
    ):
        if hooks:
            return next(iter(hooks.values()))
    # Schedulers and the profiler wrap `step` too, which does no harm.
    step: Any = optimizer.step
    while step is not None:
        step = step.__func__ if inspect.ismethod(step) else step
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return step
        step = getattr(step, "__wrapped__", None)
    return None


def gathers_as(subclass: Any, base: Any) -> bool:
    """Whether torch's `step` finds the parameters and the state of a subclass as it does those of its base."""
    return subclass._init_group is base._init_group


def stepping_with(stock: Any, step: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[..., Any]:
    """A class's `step` in which the update proper is `step(torch's own)`. Step hooks run if they do in `stock`."""
    if not getattr(stock, "hooked", False):
        return step(stock)
    return Optimizer.profile_hook_step(step(stock.__wrapped__))


def is_only_scheduled(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step` is its class's, within the wrapper by which a scheduler does `note_step`."""
    step: Any = optimizer.step
    return hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step


def note_step(optimizer: Optimizer) -> None:
    """Tell schedulers that the optimizer has stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def increment(counters: list[Tensor]) -> None:
    torch._foreach_add_(counters, _ONE, alpha=1.0)


def on_manual_seed(listener: Callable[[int], None]) -> AbstractContextManager[Any]:
    """Report each `torch.manual_seed`, just before it takes effect."""
    original = torch.random._seed_custom_device

    def seed_devices(seed: int) -> None:
        original(seed)
        listener(seed)

    return mock.patch.object(torch.random, "_seed_custom_device", seed_devices)


@contextmanager
def scoped_kernels() -> Iterator[torch.library.Library]:
    """A library of ATen kernels that are withdrawn at the end of the block."""
    with torch.library._scoped_library("aten", "IMPL") as library, ExitStack() as stack:
        register = library.impl

        def impl(name: Any, kernel: Any, key: str, *, with_keyset: bool = False, **options: Any) -> None:
            register(name, kernel, key, with_keyset=with_keyset, **options)
            name = (name if isinstance(name, str) else name.name()).removeprefix("aten::")
            entry = kernel if with_keyset else lambda _, *args, **kwargs: kernel(*args, **kwargs)
            _python_kernels.setdefault((name, key), []).append(entry)
            stack.callback(_python_kernels[name, key].remove, entry)

        with mock.patch.object(library, "impl", impl):
            yield library


def kernel_in_force(name: str, key: str) -> Callable[..., Any]:
    """A function of a key set and an operator's arguments, for a new kernel to wrap.

    On fake tensors, torch sends a call of any Python kernel to the newest one, so a wrapper would call itself.
    """
    own = _python_kernels.get((name, key))
    return own[-1] if own else torch.library.get_kernel(f"aten::{name}", key).call_boxed


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call this at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that each rank keeps for itself."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ignore_in_ddp(module: torch.nn.Module, names: list[str]) -> None:
    vars(module)["_ddp_params_and_buffers_to_ignore"] = [*ignored_by_ddp(module), *names]


def has_global_hooks() -> bool:
    """Whether there are hooks for all modules."""
    return any(_GLOBAL_HOOKS)


def without_global_hooks() -> AbstractContextManager[Any]:
    stack = ExitStack()
    for hooks in filter(None, _GLOBAL_HOOKS):
        stack.enter_context(mock.patch.dict(hooks, clear=True))
    return stack


def read_sharded_scalars_whole() -> None:
    """From now on, `.item()` of a `DTensor` that is a partial result, such as a norm, is not this rank's part alone."""
    dispatcher = import_module("torch.distributed.tensor").DTensor._op_dispatcher
    read = torch.ops.aten._local_scalar_dense.default
    dispatcher._custom_op_handlers[read] = lambda _, args, __: args[0].detach().full_tensor().item()


def mark_started(device_type: str) -> None:
    """Without this mark on a device's module, activation checkpointing draws other dropout in its second pass."""
    getattr(torch, device_type)._initialized = True


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def place_of_buffer(module: torch.nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dictionary that holds a buffer of the module or of one within it, and the key."""
    path, _, key = name.rpartition(".")
    return module.get_submodule(path)._buffers, key


def with_batch_sampler(loader: Any, batch_sampler: Any, growth: int) -> Any:
    """Copy a DataLoader, whatever its class takes as arguments. The new batches are `growth` times as large."""
    result = copy.copy(loader)
    vars(result).update(
        batch_sampler=batch_sampler, batch_size=loader.batch_size and loader.batch_size * growth, _iterator=None
    )
    return result


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether operators on these do more than compute: for a subclass, forward-mode gradients or torch.func."""
    if torch._C._functorch.maybe_current_level() is not None or torch.autograd.forward_ad._current_level >= 0:
        return True
    return any(issubclass(kind, Tensor) for kind in set(map(type, values)) - {Tensor, torch.nn.Parameter})


def route_calls(module: torch.nn.Module, route: Callable[..., Any]) -> None:
    """Have `module(...)` call `route(call, ...)`, unless it is compiled. Copies and pickles do not keep this."""
    reference = weakref.ref(module)

    def routed(*args: Any, **kwargs: Any) -> Any:
        return route(reference()._call_impl, *args, **kwargs)  # type: ignore[union-attr]

    if module._compiled_call_impl is None or getattr(module._compiled_call_impl, "__code__", None) is routed.__code__:
        module._compiled_call_impl = routed
