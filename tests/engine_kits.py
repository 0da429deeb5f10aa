"""What tests must know of each XLA engine. A test with the mark `xla` runs once for each that is installed."""

import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch


def _started(*_, **__):
    pytest.fail("the runtime was started")


class OnXLA:
    is_xla = True

    def strategy(self, package, **options):
        return package.SingleDeviceXLAStrategy(**options)


class TorchXLA(OnXLA):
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

    def indices(self, tensors):
        """Of the devices that the tensors are on."""
        return {tensor.device.index for tensor in tensors}

    def first_shard(self, tensor):
        import torch_xla

        torch_xla.sync(wait=True)
        (((shard, _), *_),) = torch_xla._XLAC._get_local_shards([tensor.detach()])
        return shard

    def unstart(self, patch, start=_started):
        """Make the library as it is before its runtime starts, with `start` in the place of what would start it."""
        import torch_xla

        patch.setattr(torch_xla._XLAC, "_xla_runtime_is_initialized", lambda: False)
        for name in ("get_devices", "get_runtime_devices", "get_default_device"):
            patch.setattr(torch_xla._XLAC, f"_xla_{name}", start)
        patch.setattr(torch_xla._XLAC, "_init_computation_client", start)

    def attach(self, patch, chips, kind, libtpu=True):
        patch.setattr("torch_xla._internal.tpu.num_available_chips", lambda: chips)
        patch.setattr("torch_xla._found_libtpu", libtpu)
        patch.setenv("TPU_ACCELERATOR_TYPE", kind)

    def give_memory(self, patch, used, peak, limit):
        figures = {"bytes_used": used, "peak_bytes_used": peak, "bytes_limit": limit}
        patch.setattr("torch_xla.core.xla_model.get_memory_info", lambda device: figures)

    def spoil_uploads(self, patch, spoil):
        import torch_xla

        upload = torch_xla._XLAC._xla_tensors_from_aten
        patch.setattr(torch_xla._XLAC, "_xla_tensors_from_aten", lambda ts, to: upload(list(map(spoil, ts)), to))

    def before_compiles(self, patch, look):
        """`look` gets the HLO of each step or update that is compiled for replay."""
        import torch_xla

        from sparkgap.engines.torch_xla import private

        def spy(outputs, donors):
            look(torch_xla._XLAC._get_xla_tensors_hlo(outputs))
            return stock(outputs, donors)

        stock = private.graphs.compile_graph
        patch.setattr(private.graphs, "compile_graph", spy)

    def text_of(self, tensors):
        """The HLO of the work that these wait for."""
        import torch_xla

        return torch_xla._XLAC._get_xla_tensors_hlo(tensors)


class Jax(OnXLA):
    name = module = device_type = "jax"

    def device(self, index=0):
        """torch has one name for whichever device the run uses."""
        return torch.device(self.device_type, 0)

    @functools.cached_property
    def _counted(self):
        """Compiles are JAX's own count. The others are counted at the calls that hand work to JAX."""
        import jax
        import numpy as np

        from sparkgap.engines.jax.target import Executable, Target

        counted = Counter()

        def count(owner, method, tally):
            stock = getattr(owner, method)
            setattr(
                owner, method, lambda self, values, *rest: counted.update(tally(values)) or stock(self, values, *rest)
            )

        def on_host(values):
            return [isinstance(each, np.ndarray) for each in values]

        count(Executable, "__call__", lambda values: {"executions": 1, "uploads": any(on_host(values))})
        count(Target, "put", lambda values: {"uploads": 1})
        count(Target, "fetch", lambda values: {"downloads": not all(on_host(values))})
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: counted.update(compiles=event.endswith("/backend_compile_duration"))
        )
        return counted

    def counts(self):
        return {name: int(self._counted[name]) for name in TorchXLA.METRICS}

    def arrays(self, tensors):
        from sparkgap.engines.jax import launches
        from sparkgap.engines.jax.tensors import holder, value_of

        launches.flush()
        return [holder(value_of(tensor)).array for tensor in tensors]

    def addresses(self, tensors):
        return tuple(array.unsafe_buffer_pointer() for array in self.arrays(tensors))

    def indices(self, tensors):
        return {device.id for array in self.arrays([tensor + 0 for tensor in tensors]) for device in array.devices()}

    def first_shard(self, tensor):
        import numpy as np

        (array,) = self.arrays([tensor])
        is_whole = isinstance(array, np.ndarray) or array.is_fully_replicated  # It may be that of a larger storage.
        return tensor.detach().cpu() if is_whole else torch.tensor(np.asarray(array.addressable_shards[0].data))

    def unstart(self, patch, start=_started):
        patch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
        patch.setattr("jax._src.xla_bridge.backends", start)
        patch.setattr("jax._src.xla_bridge.get_backend", start)

    def attach(self, patch, chips, kind, libtpu=True):
        from jax._src import hardware_utils

        version = getattr(hardware_utils.TpuVersion, kind.partition("-")[0], None)
        patch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, version))
        module = SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("libtpu", None))
        patch.setitem(sys.modules, "libtpu", module if libtpu else None)

    def give_memory(self, patch, used, peak, limit):
        figures = {"bytes_in_use": used, "peak_bytes_in_use": peak, "bytes_limit": limit}
        patch.setattr("jax.local_devices", lambda **_: [SimpleNamespace(memory_stats=lambda: figures)])

    def spoil_uploads(self, patch, spoil):
        from sparkgap.engines.jax import arrays

        copy = arrays.from_tensor
        patch.setattr(arrays, "from_tensor", lambda tensor: copy(spoil(tensor)))

    def before_compiles(self, patch, look):
        from sparkgap.engines.jax.target import Target

        def spy(target, function, forms, origins, donated, results, weights=None, early=()):
            if weights is not None:
                look(self._text(function, forms))
            return stock(target, function, forms, origins, donated, results, weights, early)

        stock = Target.compile
        patch.setattr(Target, "compile", spy)

    def text_of(self, tensors):
        from sparkgap.engines.jax import launches, target

        def spy(function, forms, *others):
            texts.append(self._text(function, forms))
            return stock(function, forms, *others)

        texts, stock = [], target.current.compile
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launches, "_executables", {})
            patch.setattr(target.current, "compile", spy)
            launches.flush()
        return texts[0]

    def _text(self, function, forms):
        import jax

        from sparkgap.engines.jax import arrays, target

        with arrays.settings():
            lowered = jax.jit(function).lower(*map(target.abstract, forms))
        text = lowered.as_text("hlo")
        # Each operator is a function, which the compiler inlines at each call.
        bodies = dict(re.findall(r"^(?:ENTRY )?(\S+) \{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))

        def inlined(body):
            return re.sub(r"(?:to_apply|body)=([^\s,]+)", lambda found: "\n" + inlined(bodies[found[1]]), body)

        return inlined(bodies[re.search(r"ENTRY (\S+)", text)[1]])


class StandIn:
    """The engine for vendors' compilers, on the stand-in that `--device` has chosen."""

    is_xla = False

    def __init__(self, name, device_type, strategy):
        self.name, self.device_type, self._strategy = name, device_type, strategy

    def strategy(self, package, replay=True, **options):
        return getattr(package, self._strategy)(replay=replay, **options)

    def device(self, index=0):
        return torch.device(self.device_type, 0)

    def counts(self):
        import stand_in

        work, compiles = stand_in.loaded.work, stand_in.events.count("compile")
        counts = {"compiles": compiles, "executions": stand_in.loaded.compiler.launches}
        counts["reductions"] = stand_in.events.count("all_reduce")
        return counts | {name: getattr(work, name) for name in ("uploads", "downloads", "operators")}

    def before_compiles(self, patch, look):
        """`look` gets a line for each operator of a graph, in the form of HLO's."""
        import stand_in

        def spy(graph, examples):
            look("\n".join(f" {node.target._opname}(" for node in graph.graph.nodes if hasattr(node.target, "_opname")))
            return stock(graph, examples)

        stock = stand_in.loaded.compiler.lower
        patch.setattr(stand_in.loaded.compiler, "lower", spy)


KITS = {kit.name: kit for kit in [TorchXLA(), Jax()]}
STAND_INS = {
    "hpu": StandIn("hpu", "hpu", "SingleHPUStrategy"),
    "torch_tpu": StandIn("torch_tpu", "tpu", "SingleTorchTPUStrategy"),
}


@functools.cache
def installed():
    """Engines need different versions of torch, so one at most is usable. torch_xla's has jax for preflight."""
    if name := os.environ.get("STAND_IN"):
        return [STAND_INS[name]]
    return [kit for kit in KITS.values() if importlib.util.find_spec(kit.module)][:1]


DEVICE = installed()[0].device_type if installed() else "xla"
"""What tensors are moved to."""


def uninstall(patch):
    from sparkgap.engines.jax import loader

    patch.setitem(sys.modules, "torch_xla", None)
    patch.setattr(loader, "objection", lambda: "jax is not installed")
