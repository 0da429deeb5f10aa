"""All that a new device takes: a backend, and one entry in the catalogue. This one's chips are the host's CPU."""

import torch

from sparkgap.backends import catalogue
from sparkgap.backends.eager import EagerBackend
from sparkgap.engines.base import Memory

catalogue.DEVICES["toy"] = f"{__name__}:ToyBackend"


class ToyBackend(EagerBackend):
    name, device_type, label = "toy", "cpu", "toy chip"
    package, how_to_install = "torch", "Install torch."
    collectives, compiler = "gloo", "aot_eager"
    can_replay = False  # Replay tells the device's tensors from the host's.
    variables = ("TOY_",)
    claimed_units = []

    def units(self):
        return [0, 1]

    def is_started(self):
        return bool(self.claimed_units)

    def select(self, unit):
        self.claimed_units.append(unit)

    def prepare(self, job, is_launcher):
        pass

    def join(self, job, rank, local_rank, unit):
        return local_rank

    def kind(self):
        return "Toy 1"

    def memory(self, device):
        return Memory(0, 0, 2**30, 2**30, of_host=False)

    def stats(self):
        return self.memory(self.device).figures()

    def random_state(self):
        return torch.get_rng_state()

    def set_random_state(self, state):
        torch.set_rng_state(state)

    def seed(self, seed):
        pass
