"""`preflight`: whether a training step compiles and fits on a TPU that is not there."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from sparkgap.cluster.sharding import Rules
from sparkgap.dry_run.result import Preflight
from sparkgap.dry_run.session import DEFAULT_TIMEOUT, Question, Session


def preflight(
    module: torch.nn.Module,
    batch: Any,
    tpu: str = "v5e-1",
    precision: str = "32-true",
    sharding: str = "data",
    *,
    mesh: Mapping[str, int] | None = None,
    rules: Rules | None = None,
    split_batches: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Preflight:
    """Compile the training step with Google's TPU compiler, on this machine. The module is left as it is.

    Args:
        module: A LightningModule, which may be on the meta device.
        batch: One batch of the training loader, or that loader, or a data module.
        tpu: Cloud TPU's name for a slice, such as `"v5e-8"` or `"v4-32"`.
        precision: As for the Trainer. `sharding`, `mesh`, `rules` and `split_batches` are as for `XLAStrategy`.
        timeout: The seconds that tracing, and each compile, may take.
    """
    from sparkgap.plugins.precision import supported  # It loads Lightning, which takes seconds.

    question = Question(tpu, supported(precision, "xla"), sharding, mesh, rules, split_batches)
    with Session(timeout) as session:
        session.load(*subject(module, batch))
        return session.judge(question)


def subject(module: Any, data: Any) -> tuple[torch.nn.Module, Any]:
    """Return the module and one batch. The classes may be those of either of Lightning's distributions."""
    check_subject(module, data, "Preflight")
    with torch.random.fork_rng(devices=[]):
        is_loader = isinstance(data, DataLoader) or is_a(data, "LightningDataModule")
        if is_a(data, "LightningDataModule"):
            data.prepare_data()
            data.setup("fit")
            data = data.train_dataloader()
        if is_loader and (data := next(iter(data), None)) is None:
            raise ValueError("The training loader gives no batch. Pass one that has data, or a batch.")
    return module, data


def check_subject(module: Any, data: Any, who: str) -> None:
    if not is_a(module, "LightningModule"):
        raise TypeError(f"{who} needs a LightningModule, and got a {type(module).__name__}. Wrap the model in one.")
    if data is None:
        raise TypeError(f"{who} needs a batch, a DataLoader or a data module, and got None.")


def package_for(module: Any) -> str:
    """The package whose plug-ins serve the module's namespace."""
    import lightning

    return "sparkgap" if isinstance(module, lightning.LightningModule) else "sparkgap.standalone"


def is_a(value: Any, name: str) -> bool:
    return any(cls.__name__ == name for cls in type(value).__mro__)
