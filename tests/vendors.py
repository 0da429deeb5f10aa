"""The public names of each backend, for the conformance suite and its scripts."""

from typing import NamedTuple


class Names(NamedTuple):
    name: str
    device_type: str
    accelerator: str
    single: str
    ddp: str | None = None

    def strategy(self, package, **options):
        return getattr(package, self.single)(accelerator=getattr(package, self.accelerator)(), **options)


BACKENDS = {
    "xla": Names("xla", "xla", "XLAAccelerator", "SingleDeviceXLAStrategy"),
    "tpu": Names("tpu", "xla", "TPUAccelerator", "SingleDeviceXLAStrategy"),
    "hpu": Names("hpu", "hpu", "HPUAccelerator", "SingleHPUStrategy", "HPUDDPStrategy"),
    "torch_tpu": Names("torch_tpu", "tpu", "TorchTPUAccelerator", "SingleTorchTPUStrategy", "TorchTPUDDPStrategy"),
}
