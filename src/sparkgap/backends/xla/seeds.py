"""Tie the device's random numbers to torch's own generator."""

import hashlib

import torch
import torch_xla.core.xla_model as xm


class Seeds:
    """Derives each graph's seed from the state of the host's generator, which advances only if the seed was used.

    So `seed_everything`, `torch.manual_seed` and a restored generator all act on the device, and a model that draws
    nothing shuffles its data exactly as it does on the CPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = str(device)
        self._given: int | None = None

    def settle(self) -> None:
        """Account for what lazy operations have drawn. Call it before anything else moves the device's seed."""
        if self._given is not None and xm.get_rng_state(self._device) != self._given:
            _advance()
        self._given = None

    def renew(self, generator: torch.Generator = torch.default_generator) -> None:
        """Seed the lazy operations that follow."""
        self._given = _peek(generator)
        xm.set_rng_state(self._given, self._device)

    def draw(self) -> torch.Tensor:
        """Return the seed for one run of a compiled program."""
        self.settle()
        seed = _peek(torch.default_generator)
        _advance()
        self.renew()
        return torch.tensor(seed)


_by_device: dict[torch.device, Seeds] = {}


def of(device: torch.device) -> Seeds:
    """A device has one seed, however many runs use it."""
    return _by_device.setdefault(device, Seeds(device))


def restart_all(seed: int) -> None:
    for seeds in _by_device.values():
        seeds.renew(torch.Generator().manual_seed(seed))


def _peek(generator: torch.Generator) -> int:
    digest = hashlib.blake2b(generator.get_state().numpy().data, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _advance() -> None:
    torch.rand((), dtype=torch.float32, device="cpu")
