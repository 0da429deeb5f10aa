"""The public names of each backend, for the conformance suite and its scripts."""

from typing import NamedTuple

from engine_kits import DEVICE


class Names(NamedTuple):
    name: str
    device_type: str
    accelerator: str
    single: str
    ddp: str | None = None
    fsdp: str | None = None

    def strategy(self, package, **options):
        return getattr(package, self.single)(accelerator=getattr(package, self.accelerator)(), **options)


BACKENDS = {
    "xla": Names("xla", DEVICE, "XLAAccelerator", "SingleDeviceXLAStrategy"),
    "tpu": Names("tpu", DEVICE, "TPUAccelerator", "SingleDeviceXLAStrategy"),
    "hpu": Names("hpu", "hpu", "HPUAccelerator", "SingleHPUStrategy", "HPUDDPStrategy", "HPUFSDPStrategy"),
    "torch_tpu": Names(
        "torch_tpu",
        "tpu",
        "TorchTPUAccelerator",
        "SingleTorchTPUStrategy",
        "TorchTPUDDPStrategy",
        "TorchTPUFSDPStrategy",
    ),
}
