"""Average gradients over the ranks of a job, in the place of DistributedDataParallel, whose hooks replay would bypass.

Whichever path a rank's step takes, it makes the same collectives: one vote, and then one for each bucket. So ranks may
use different parameters, and one may run in pieces while another is replayed whole.
"""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.cluster import ranks
from sparkgap.core import torch_private
from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture.recorder import Recording
from sparkgap.replay.programs import Objective, Outcome, Programs, Traced
from sparkgap.replay.update.clipping import Clipping, clip_and_update
from sparkgap.replay.update.rules import Layout
from sparkgap.replay.updater import Updater, parameters_of
from sparkgap.report.watch import Watch


class _Member(NamedTuple):
    """A gradient or a buffer, as it travels."""

    shape: torch.Size
    dtype: torch.dtype
    is_buffer: bool


class _Plan(NamedTuple):
    """All ranks have the same. The gradients come first."""

    members: tuple[_Member, ...]
    buckets: tuple[tuple[int, ...], ...]

    def split(self, buckets: Sequence[Tensor]) -> dict[int, Tensor]:
        parts: dict[int, Tensor] = {}
        for indices, bucket in zip(self.buckets, buckets, strict=False):
            parts.update(zip(indices, bucket.split([math.prod(self.members[i].shape) for i in indices]), strict=True))
        return {index: part.view(self.members[index].shape) for index, part in parts.items()}


@functools.lru_cache(16)
def _plan(members: tuple[_Member, ...], bucket_bytes: int) -> _Plan:
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, (shape, dtype, is_buffer) in enumerate(members):
        bucket, size = filling.get((dtype, is_buffer), ([], bucket_bytes))
        if size >= bucket_bytes:
            buckets.append(bucket := [])
            size = 0
        bucket.append(index)
        filling[dtype, is_buffer] = bucket, size + math.prod(shape) * dtype.itemsize
    return _Plan(members, tuple(map(tuple, buckets)))


class _Packing(NamedTuple):
    """The end of the program before the reduction. It returns the buckets."""

    plan: _Plan
    learners: tuple[int | None, ...]
    """For each member, the position of the step's input whose gradient it takes."""
    held: tuple[int | None, ...]
    """The position of its earlier gradient, or of the buffer, among the step's inputs, its slots and the rest."""
    ranks: int
    device: torch.device

    def __call__(self, step: Traced, rest: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*step.inputs, *step.values, *rest]

        def share(index: int) -> Tensor:
            (shape, dtype, is_buffer), learner, held = self.plan.members[index], self.learners[index], self.held[index]
            terms = [] if held is None else [tensors[held].detach()]
            terms += [step.grads.pop(learner)] if learner in step.grads else []
            if not terms:
                return torch.zeros(math.prod(shape), dtype=dtype, device=self.device)
            total = sum(terms[1:], terms[0]).flatten()
            return total if is_buffer else total / self.ranks

        return [torch.cat(list(map(share, bucket))) for bucket in self.plan.buckets]

    def alone(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self(Traced((), [], {}), tensors)


class _Unpacking(NamedTuple):
    """The program after the reduction. It takes the buckets, the buffers, and then what the update does."""

    plan: _Plan
    returned: tuple[int, ...]
    """The members whose gradients are results as they stand. Those of the update follow."""
    updated: tuple[int, ...] = ()
    layout: Layout = ()
    clipping: Clipping | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        parts, rest = self.plan.split(tensors), iter(tensors[len(self.plan.buckets) :])
        for index, member in enumerate(self.plan.members):
            if member.is_buffer:
                next(rest).copy_(parts[index])
        results = [parts[index] for index in self.returned]
        if self.updated:
            parameters, grads = [next(rest) for _ in self.updated], [parts[index] for index in self.updated]
            results += clip_and_update(self.clipping, self.layout, parameters, grads, list(rest))
        return results


@dataclass
class _Replica:
    """A module that each rank has a copy of."""

    module: "weakref.ref[Module]"
    parameters: Sequence[Tensor]
    buffers: list[tuple[dict[str, Any], str]]
    """Where each is kept, since a step may assign another tensor."""
    hooks: list[Any]
    blocks: int = 0


class Reducer:
    def __init__(self, engine: ReplayEngine, watch: Watch, updater: Updater, options: ranks.Averaging) -> None:
        self._device, self._updater, self._options = engine.device, updater, options
        self._programs = Programs(engine, nullcontext, watch)
        self._replicas: list[_Replica] = []
        self._queued: Any = lambda: None

    def adopt(self, module: Module) -> None:
        """Give all ranks the first one's weights, and from now on reduce at the end of each backward pass."""
        known = {id(parameter) for replica in self._replicas for parameter in replica.parameters}
        ignored = torch_private.ignored_by_ddp(module)
        parameters = [p for name, p in module.named_parameters() if name not in ignored and id(p) not in known]
        names = [name for name, _ in module.named_buffers() if name not in ignored and self._options.shares_buffers]
        buffers = [torch_private.place_of_buffer(module, name) for name in names]
        ranks.share([*parameters, *(owner[name] for owner, name in buffers)])
        hooks = [self._hook(parameter) for parameter in parameters if parameter.is_floating_point()]
        self._replicas.append(_Replica(weakref.ref(module), parameters, buffers, hooks))

    def release(self) -> None:
        for replica in self._replicas:
            for _, handle in replica.hooks:
                handle.remove()
        self._replicas.clear()
        self._programs.release()

    @property
    def is_due(self) -> bool:
        return any(not replica.blocks for replica in self._replicas)

    @contextmanager
    def blocked(self, module: Module) -> Iterator[None]:
        """The module's gradients stay this rank's own until a backward pass outside the block."""
        replicas = [replica for replica in self._replicas if replica.module() is module]
        for replica in replicas:
            replica.blocks += 1
        try:
            yield
        finally:
            for replica in replicas:
                replica.blocks -= 1

    def launch(
        self,
        programs: Programs,
        recording: Recording,
        objective: Objective,
        learners: Sequence[Tensor],
        optimizer: Optimizer | None,
        clipping: Clipping | None,
    ) -> Outcome:
        """Launch a step up to the reduction. Its outcome, once completed, has the sums with what `.grad` holds now."""
        parameters, buffers = self._due()
        packing, rest = self._packing(parameters, buffers, recording.inputs, recording.slots)
        outcome, buckets = programs.launch_with(recording, objective, packing, rest)
        learning = set(map(id, learners))
        used = [id(parameter) in learning or parameter.grad is not None for parameter in parameters]
        own = {id(tensor) for tensor, _ in outcome.grads}

        def reduce() -> None:
            shared = set(map(id, parameters))
            unshared = [p for p in parameters_of(optimizer) if id(p) not in shared] if optimizer else []
            is_whole = not any(id(parameter) in own or parameter.grad is not None for parameter in unshared)
            fusion = (optimizer, clipping) if is_whole else (None, None)
            self._reduce(outcome, packing.plan, buckets, parameters, buffers, used, *fusion)

        outcome.rest = reduce
        return outcome

    def _hook(self, parameter: Tensor) -> tuple[Any, Any]:
        """On autograd's node, which lasts while it is held. A frozen parameter gets one too, for when it thaws."""
        requires_grad, reducer = parameter.requires_grad, weakref.proxy(self)
        with torch.enable_grad():
            node = get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(requires_grad)
        return node, node.register_hook(lambda *_: reducer._queue())

    def _queue(self) -> None:
        """The backward pass holds the callback, so one that fails leaves no trace, and one within it adds none."""
        if self._queued() is None and self.is_due:
            callback = functools.partial(self._reduce_held)
            self._queued = weakref.ref(callback)
            torch_private.after_backward(callback)

    def _reduce_held(self) -> None:
        """Reduce what a real backward pass has left in `.grad`."""
        self._queued = lambda: None
        (parameters, buffers), outcome = self._due(), Outcome()
        packing, tensors = self._packing(parameters, buffers, (), ())
        buckets = self._programs.run(packing, packing.alone, tensors, "the gradients' way to other ranks")
        self._reduce(outcome, packing.plan, buckets, parameters, buffers, [p.grad is not None for p in parameters])
        self._programs.accumulate(outcome.grads)

    def _due(self) -> tuple[list[Tensor], list[Tensor]]:
        due = [replica for replica in self._replicas if not replica.blocks]
        parameters = [p for replica in due for p in replica.parameters if p.requires_grad or p.grad is not None]
        buffers = (owner.get(name) for replica in due for owner, name in replica.buffers)
        return parameters, [buffer for buffer in buffers if buffer is not None and not buffer.is_cpu]

    def _packing(
        self, parameters: list[Tensor], buffers: list[Tensor], inputs: Sequence[Tensor], slots: Sequence[Tensor]
    ) -> tuple[_Packing, list[Tensor]]:
        """The ending, and its arguments."""
        members = [_Member(p.shape, p.dtype, False) for p in parameters]
        plan = _plan((*members, *(_Member(b.shape, b.dtype, True) for b in buffers)), self._options.bucket_bytes)
        places = dict(zip(map(id, (*inputs, *slots)), count()))
        learners = (*map(places.get, map(id, parameters)), *[None] * len(buffers))
        held = [*(parameter.grad for parameter in parameters), *buffers]
        rest = [tensor for tensor in held if tensor is not None and id(tensor) not in places]
        places.update(zip(map(id, rest), count(len(inputs) + len(slots))))
        size = distributed.get_world_size()
        return _Packing(plan, learners, tuple(map(places.get, map(id, held))), size, self._device), rest

    def _reduce(
        self,
        outcome: Outcome,
        plan: _Plan,
        buckets: list[Tensor],
        parameters: list[Tensor],
        buffers: list[Tensor],
        used: list[bool],
        optimizer: Optimizer | None = None,
        clipping: Clipping | None = None,
    ) -> None:
        """A parameter that no rank has used keeps None for a gradient, as it does on one device."""
        present = self._vote(plan, parameters, used)
        works: list[Any] = [
            distributed.broadcast(bucket, 0, async_op=True)
            if plan.members[indices[0]].is_buffer
            else distributed.all_reduce(bucket, async_op=True)
            for indices, bucket in zip(plan.buckets, buckets, strict=True)
        ]
        for parameter in parameters:
            parameter.grad = None
        update = self._updater.to_fuse(optimizer, list(compress(parameters, present))) if optimizer else None
        for work in works:
            work.wait()
        indices = dict(compress(zip(map(id, parameters), count()), present))
        updated = tuple(indices.pop(id(parameter)) for parameter in update.parameters) if update else ()
        unpacking = _Unpacking(plan, tuple(indices.values()), updated, update.layout if update else (), clipping)
        # An earlier forward pass may have saved a buffer, whose version must not rise.
        tensors = [*buckets, *(buffer.data for buffer in buffers)]
        tensors += [*update.parameters, *update.tensors] if update else []
        results = self._programs.run(unpacking, unpacking.__call__, tensors, "the work after the reduction")
        outcome.grads += zip(map(parameters.__getitem__, unpacking.returned), results, strict=False)
        if update:
            self._programs.conclude(outcome, update, clipping, results[len(indices) :], None)

    def _vote(self, plan: _Plan, parameters: list[Tensor], used: list[bool]) -> list[bool]:
        """Whether any rank has a gradient for each parameter. The hosts settle this while the devices work."""
        states = dict(zip(map(id, parameters), used, strict=True))
        known = [states.get(id(parameter)) for replica in self._replicas for parameter in replica.parameters]
        size = sum(math.prod(member.shape) for member in plan.members)
        claims = [size, *(state is not None for state in known)]
        highest = ranks.highest([*claims, *(-claim for claim in claims), *map(bool, known)], self._options.timeout)
        if highest[: len(claims)] != [-number for number in highest[len(claims) : 2 * len(claims)]]:
            raise RuntimeError(
                "The ranks differ in which parameters require a gradient, or in the sizes of their buffers, so these "
                "cannot be averaged. Freeze the same parameters on each rank, or pass broadcast_buffers=False."
            )
        return [bool(flag) for flag, state in zip(highest[2 * len(claims) :], known, strict=True) if state is not None]
