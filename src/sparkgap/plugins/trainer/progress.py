"""Say "compiling" in the progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..namespace import RichProgressBar, TQDMProgressBar, Trainer

_SUFFIX = " (compiling)"


@contextmanager
def showing_compile(trainer: Trainer) -> Iterator[None]:
    callback = trainer.progress_bar_callback
    stage = "train" if trainer.training else "test" if trainer.testing else "predict" if trainer.predicting else "val"
    if isinstance(callback, TQDMProgressBar) and callback.is_enabled:
        with _in_tqdm(callback, stage):
            yield
    elif isinstance(callback, RichProgressBar) and callback.is_enabled and callback.progress is not None:
        with _in_rich(callback.progress):
            yield
    else:
        yield


@contextmanager
def _in_tqdm(callback: TQDMProgressBar, stage: str) -> Iterator[None]:
    try:
        bar = getattr(callback, f"{stage}_progress_bar")
        description = bar.desc
    except (TypeError, AttributeError):  # The bar does not exist yet, or is switched off.
        yield
        return
    bar.set_description_str(description.removesuffix(": ") + _SUFFIX)
    try:
        yield
    finally:
        bar.set_description_str(description)


@contextmanager
def _in_rich(progress: Any) -> Iterator[None]:
    descriptions = {task.id: task.description for task in progress.tasks[-1:]}
    for task, description in descriptions.items():
        progress.update(task, description=description.rstrip() + _SUFFIX, refresh=True)
    try:
        yield
    finally:
        for task, description in descriptions.items():
            progress.update(task, description=description, refresh=True)
