"""Make one call, in one form, on one device."""

import copy
from dataclasses import dataclass

import torch
from cases import tensors
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


@dataclass
class Result:
    values: list
    """What is returned, the arguments as they are afterwards, and then any gradients."""
    returned: object = None
    gradients: int = 0
    is_random: bool = False
    error: Exception | None = None


class Placed:
    """The arguments of a case on a device. All forms share the data, so that a compiler can share their work."""

    def __init__(self, case, device="cpu", upload=list):
        self.case, self.device = case, torch.device(device)
        self._leaves, self._structure = tree_flatten((case.args, case.kwargs))
        self._upload, self._data = upload, None

    def call(self, form, like=None):
        """`like` is what the plain form returns on the CPU."""
        print(f"{self.case.label} ({form}) on {self.device}", flush=True)  # This names the call if the process ends.
        state = torch.get_rng_state()
        try:
            with torch.set_grad_enabled(form == "gradients"):
                result = self._call(form, like)
        except Exception as error:
            return Result([], error=error)
        result.is_random = not torch.equal(state, torch.get_rng_state())
        return result

    def _call(self, form, like):
        case = self.case
        args, kwargs = self._arguments(form == "gradients")
        given = tensors((args, kwargs))
        wanted = [each for each in given if each.requires_grad]
        if case.module is not None:
            args = (copy.deepcopy(case.module).to(self.device), *args)
            wanted += args[0].parameters()
        if form == "out":
            out = tree_map_only(torch.Tensor, lambda each: torch.ones_like(each).to(self.device), like)
            kwargs = {**kwargs, "out": tuple(out) if isinstance(out, tuple) else out}
            given += tensors(out)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=case.autocast, cache_enabled=False):
            returned = (case.in_place if form == "in place" else case.function)(*args, **kwargs)
        grads = self._gradients(returned, wanted) if form == "gradients" else []
        return Result([*tree_leaves(returned), *given, *grads], returned, len(grads))

    def _arguments(self, with_gradients):
        if self._data is None:
            self._data = [self._place(leaf) for leaf in self._leaves]
        fresh = [
            data.clone().requires_grad_(with_gradients and leaf.requires_grad) if torch.is_tensor(leaf) else data
            for leaf, data in zip(self._leaves, self._data, strict=True)
        ]
        if relaid := self.case.relaid:
            fresh = [relaid(each) if _is_matrix(each) else each for each in fresh]
        args, kwargs = tree_unflatten(fresh, self._structure)
        return args, {**kwargs, "device": self.device} if "device" in kwargs else kwargs

    def _place(self, leaf):
        if not torch.is_tensor(leaf):
            return leaf
        if leaf.layout != torch.strided:
            return leaf.detach().to(self.device)
        return self._upload([leaf.detach().resolve_conj().clone(memory_format=torch.contiguous_format)])[0]

    def _gradients(self, returned, wanted):
        outputs = [each for each in tensors(returned) if each.requires_grad]
        if not outputs or not wanted:
            return []
        generator = torch.Generator().manual_seed(0)
        # These are exact in every dtype, so a wider reference gets the same.
        weights = [(torch.randint(-12, 20, each.shape, generator=generator) / 8).to(each.dtype) for each in outputs]
        weights = [w if each.is_cpu else self._upload([w])[0] for w, each in zip(weights, outputs, strict=True)]
        return list(torch.autograd.grad(outputs, wanted, weights, materialize_grads=True))


def _is_matrix(value):
    return torch.is_tensor(value) and value.layout == torch.strided and value.dim() > 1
