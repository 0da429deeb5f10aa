"""A process group for device tensors that relays to gloo on loopback."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, _create_work_from_future

from stand_in import events


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class RelayGroup(dist.ProcessGroup):
    """`reductions` holds the kinds of ReduceOp that the vendor accepts."""

    def __init__(self, backend, device_type, reductions, store, rank, size, timeout):
        super().__init__(rank, size)
        self._backend, self._device_type, self._reductions = backend, device_type, reductions
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)
        events.append(f"init_process_group:{backend}")

    def getBackendName(self):
        return self._backend

    # torch keeps a group's name in its C++ backends, and a Python group has none.
    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    @property
    def _device_types(self):
        """Tells the object collectives where to put their bytes."""
        return [torch.device(self._device_type)]

    def _to_host(self, tensor):
        if tensor.device.type != self._device_type:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
        return tensor.detach().cpu().contiguous()

    def _fill(self, tensor, host):
        self._to_host(tensor)
        tensor.data.copy_(host.view(tensor.shape))

    def _reduced(self, tensor, options):
        kind = options.reduceOp.op if options else dist.ReduceOp.SUM
        if kind not in self._reductions:
            raise RuntimeError(f"Unsupported ReduceOp for {self._backend.upper()} process group")
        host, relayed = self._to_host(tensor), AllreduceOptions()
        relayed.reduceOp = dist.ReduceOp.SUM if kind == dist.ReduceOp.AVG else kind
        self._gloo.allreduce([host], relayed).wait()
        return (host / self.size()).to(host.dtype) if kind == dist.ReduceOp.AVG else host

    def _gathered(self, tensor):
        host = self._to_host(tensor)
        parts = [torch.empty_like(host) for _ in range(self.size())]
        self._gloo.allgather([parts], [host]).wait()
        return parts

    def allreduce(self, tensors, opts=None):
        events.append("all_reduce")
        for tensor in tensors:
            self._fill(tensor, self._reduced(tensor, opts))
        return _finished(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors, opts):
        for tensor in tensors:
            result = self._reduced(tensor, opts)
            if self.rank() == opts.rootRank:
                self._fill(tensor, result)
        return _finished(tensors)

    def broadcast(self, tensors, opts):
        for tensor in tensors:
            host = self._to_host(tensor)
            self._gloo.broadcast([host], opts).wait()
            self._fill(tensor, host)
        return _finished(tensors)

    def allgather(self, outputs, tensors, opts=None):
        for targets, tensor in zip(outputs, tensors, strict=True):
            for target, part in zip(targets, self._gathered(tensor), strict=True):
                self._fill(target, part)
        return _finished(outputs)

    def all_gather_single(self, output, tensor, opts=None):
        self._fill(output, torch.stack(self._gathered(tensor)))
        return _finished([output])

    _allgather_base = all_gather_single

    def allgather_into_tensor_coalesced(self, outputs, tensors, opts=None):
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return _finished(outputs)

    def reduce_scatter_single(self, output, tensor, opts=None):
        events.append("reduce_scatter")
        self._fill(output, self._reduced(tensor, opts).view(self.size(), -1)[self.rank()])
        return _finished([output])

    _reduce_scatter_base = reduce_scatter_single

    def alltoall(self, outputs, tensors, opts=None):
        for target, sent in zip(outputs, self._gathered(torch.stack(tensors)), strict=True):
            self._fill(target, sent[self.rank()])
        return _finished(outputs)

    def barrier(self, opts=None):
        for index in opts.device_ids if opts else ():
            torch.empty(0, device=f"{self._device_type}:{index}")
        self._gloo.barrier().wait()
        return _finished([])
