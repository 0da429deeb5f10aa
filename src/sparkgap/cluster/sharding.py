"""Decide how tensors lie on a mesh of devices. Training and preflight share this."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Module
from torch.nn.parameter import is_lazy

from sparkgap.cluster.spec import Spec

DATA = "data"
"""The axis over which the batch is split."""
MIN_ELEMENTS = 512
"""Under fsdp, smaller tensors stay whole."""

Rules = Mapping[str, Sequence[str | Sequence[str] | None]]


class Sharding:
    """The `sharding=`, `mesh=` and `rules=` of a run on `devices` devices."""

    def __init__(self, sharding: str, mesh: Mapping[str, int] | None, rules: Rules | None, devices: int) -> None:
        check(sharding, mesh, rules)
        self.devices = devices
        self.mesh = dict(mesh or {DATA: devices})
        if math.prod(self.mesh.values()) != devices:
            raise ValueError(
                f"mesh={self.mesh!r} has {math.prod(self.mesh.values())} places, but there are {devices} devices. "
                f"Choose sizes whose product is {devices}."
            )
        self._is_fsdp = sharding == "fsdp"
        self._rules = {pattern: tuple(map(_axes, spec)) for pattern, spec in (rules or {}).items()}
        self._unmatched = list(self._rules)

    def of_batch(self, shape: Sequence[int]) -> Spec:
        is_split = len(shape) > 0 and shape[0] >= self.mesh.get(DATA, 1) > 1 and 0 not in shape
        return ((DATA,), *[()] * (len(shape) - 1)) if is_split else ((),) * len(shape)

    def of_parameters(self, module: Module) -> dict[int, Spec]:
        """Map the `id` of each parameter to its spec. Raises if a rule has matched nothing so far."""
        named = [(name, p) for name, p in module.named_parameters(remove_duplicate=False) if not is_lazy(p)]
        specs: dict[int, Spec] = {}
        for pattern, spec in self._rules.items():
            for name, parameter in named:
                if not _matches(pattern, name):
                    continue
                if len(spec) > parameter.dim():
                    raise ValueError(
                        f"The rule {pattern!r} has {len(spec)} entries, but matches {name}, whose shape is "
                        f"{tuple(parameter.shape)}. Give one entry for each dimension, or narrow the pattern."
                    )
                self._unmatched = [other for other in self._unmatched if other != pattern]
                specs.setdefault(id(parameter), spec + ((),) * (parameter.dim() - len(spec)))
        if self._unmatched:
            examples = ", ".join(name for name, _ in named[:6])
            raise ValueError(f"The rule {self._unmatched[0]!r} matches no parameter. Their names begin: {examples}.")
        return {id(p): self._with_fsdp(specs.get(id(p), ((),) * p.dim()), p.shape) for _, p in named}

    def _with_fsdp(self, spec: Spec, shape: Sequence[int]) -> Spec:
        size = self.mesh.get(DATA, 1)
        free = [dim for dim, axes in enumerate(spec) if not axes and shape[dim] >= size]
        if (
            not self._is_fsdp
            or size == 1
            or math.prod(shape) < MIN_ELEMENTS
            or not free
            or any(DATA in a for a in spec)
        ):
            return spec
        # XLA pads a dimension that does not divide, so the one that wastes least is best.
        chosen = min(free, key=lambda dim: -shape[dim] % size / shape[dim])
        return tuple((DATA,) if dim == chosen else axes for dim, axes in enumerate(spec))


def check(sharding: Any, mesh: Any, rules: Any) -> None:
    """Refuse what is wrong on any number of devices."""
    if sharding not in ("data", "fsdp"):
        raise ValueError(f"sharding={sharding!r} is not valid. Pass 'data' or 'fsdp'.")
    if mesh is not None and not (
        isinstance(mesh, Mapping)
        and mesh
        and all(isinstance(name, str) and type(size) is int and size > 0 for name, size in mesh.items())
    ):
        raise ValueError(f"mesh={mesh!r} is not valid. Map axes to positive sizes, as in {{'data': 2, 'model': 2}}.")
    axes = list(mesh or [DATA])
    if sharding == "fsdp" and DATA not in axes:
        raise ValueError(f"sharding='fsdp' shards over the axis {DATA!r}, which mesh={mesh!r} lacks. Add it.")
    if rules is not None and not isinstance(rules, Mapping):
        raise ValueError(f"rules={rules!r} is not valid. Map patterns to specs, as in {{'*.weight': ('model', None)}}.")
    for pattern, spec in (rules or {}).items():
        used: list[Any] = (
            [axis for entry in spec for axis in _axes(entry)] if isinstance(spec, list | tuple) else [None]
        )
        if not isinstance(pattern, str) or any(axis not in axes or used.count(axis) > 1 for axis in used):
            raise ValueError(
                f"The rule {pattern!r}: {spec!r} is not valid. Give a tuple with None or an axis for each dimension, "
                f"using each axis once at most. The mesh has the axes {axes}."
            )


def _axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, list | tuple) else (entry,)


def _matches(pattern: str, name: str) -> bool:
    with suppress(re.error):
        if re.search(pattern, name):
            return True
    return fnmatchcase(name, pattern)
