"""What tests must know of each XLA engine. A test with the mark `xla` runs once for each that is installed."""

import functools
import importlib.util

import torch


class TorchXLA:
    name = module = "torch_xla"
    device_type = "xla"
    METRICS = {
        "compiles": "CompileTime",
        "executions": "ExecuteTime",
        "uploads": "TransferToDeviceTime",
        "downloads": "TransferFromDeviceTime",
    }

    def device(self, index=0):
        return torch.device(self.device_type, index)

    def counts(self):
        """The compiles, executions and transfers of this process so far."""
        import torch_xla.core.xla_model as xm
        from torch_xla.debug import metrics

        xm.wait_device_ops()
        return {name: (metrics.metric_data(metric) or [0])[0] for name, metric in self.METRICS.items()}

    def addresses(self, tensors):
        """Where the tensors' buffers are."""
        import torch_xla

        torch_xla.sync(wait=True)
        return tuple(map(torch_xla._XLAC._unsafe_buffer_pointer, tensors))

    def first_shard(self, tensor):
        import torch_xla

        torch_xla.sync(wait=True)
        (((shard, _), *_),) = torch_xla._XLAC._get_local_shards([tensor.detach()])
        return shard


KITS = {kit.name: kit for kit in [TorchXLA()]}


@functools.cache
def installed():
    """Engines need different versions of torch, so an environment has one at most."""
    return [kit for kit in KITS.values() if importlib.util.find_spec(kit.module)]
